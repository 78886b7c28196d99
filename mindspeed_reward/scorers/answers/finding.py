"""Finding a response's final answer, for `math`, `choice` and `qa`. Every search takes linear time."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from mindspeed_reward.scorers.answers.boxes import Boxes, last_boxes
from mindspeed_reward.scorers.answers.hedges import DENIES_LAST, DENIES_NEXT, DOUBT, OR
from mindspeed_reward.scorers.answers.json_fields import answer_field
from mindspeed_reward.scorers.answers.statements import last_statement
from mindspeed_reward.scorers.answers.tags import tagged_answers

Source = Literal["tag", "json", "box", "statement", "text"]

# What a trainer leaves in when it decodes without skipping special tokens.
_SPECIAL_TOKEN = re.compile(r"<[|｜](?!(?:begin|end)_of_(?:box|solution))[\w▁]{1,30}[|｜]>|</s>|<eo[ase]>")
_NEW_QUESTION = re.compile(r"^\W{0,4}(?:Question|Problem|Q|Human|User|问题)\W{0,2}\d{0,3}[:：]", re.MULTILINE)
_MAY_DENY = re.compile("[Nn][Oo'’][Tt]|never|than|不")  # Quick to rule out, as every box is asked.
_GAP = r"[\s$*,，(]{0,8}(?:\\[()\[\]][\s,(]{0,4})?"
_NAME = r"(?-i:(?!I\b)[A-Z][a-z]*)\b"
_GUESS_AFTER = re.compile(
    rf"{_GAP}(?:\.? ?(?:{OR}|but it|it)?,? ?{DOUBT}{_GAP}(?P<doubted>-?[\d\\][^\s$]{{0,40}}|{_NAME})"
    rf"|{OR}{_GAP}(?:(?P<whole>-?\d+)|(?P<name>{_NAME}))[$)]*\.?(?:\n|\Z))",
    re.IGNORECASE,
)
_GUESS_BEFORE = re.compile(rf"(?<![\w.{{}}/^])(-?\d+|{_NAME})\)?{_GAP}{OR} ?{DOUBT}?{_GAP}\Z", re.IGNORECASE)


class Answer(NamedTuple):
    """A final answer, as it was written."""

    # Several if they are offered side by side. None if the response denies its answer, or breaks off inside it.
    texts: tuple[str, ...]
    # "text" is a whole response that marks no answer.
    source: Source
    # The rest of a box's line, or the lines below a statement.
    after: str = ""
    # Whether several texts are each a guess at the whole answer, where "\boxed{1} and \boxed{2}" are its parts.
    has_alternatives: bool = False


class Expected(NamedTuple):
    """What kind of answer the question has, as tests of the text that follows "The answer is"."""

    # False for a remark, such as "Answer: Let us work it out".
    is_answer: Callable[[str], bool]
    # Whether it is plain enough to replace an earlier box.
    replaces_box: Callable[[str], bool]


ANY_TEXT = Expected(is_answer=bool, replaces_box=lambda text: False)


def without_special_tokens(text: str) -> str:
    return _SPECIAL_TOKEN.sub("\n", text)


def find_answer(text: str, expected: Expected, require_box: bool = False) -> Answer:
    """The answer in tags, a JSON field, a box or a stated conclusion, in that order, or else the whole text."""
    if "<" in text:
        text = without_special_tokens(text)
        if tagged := tagged_answers(text):
            answer = _inside(tagged, "tag", expected, require_box)
            if answer.texts or not require_box:
                return answer
    return _untagged(text.strip(), expected, require_box)


def _untagged(text: str, expected: Expected, require_box: bool) -> Answer:
    if "{" in text and (field := answer_field(text)):
        later = _marked(text[field.end :], expected._replace(is_answer=expected.replaces_box), require_box)
        return later or _inside(field.values, "json", expected, require_box)
    return _marked(text, expected, require_box) or Answer((text,) if text and not require_box else (), "text")


def _inside(contents: list[str], source: Source, expected: Expected, require_box: bool) -> Answer:
    """Tags and fields may hold the answer itself, or a box or a sentence with it."""
    answers = [
        _marked(content, expected, require_box) or Answer(() if require_box else (content,), source)
        if source == "json"
        else _untagged(content, expected, require_box)
        for content in contents
    ]
    if len(answers) == 1 and answers[0].source != "text":
        return answers[0]
    return Answer(tuple(text for answer in answers for text in answer.texts), source, has_alternatives=len(answers) > 1)


def _marked(text: str, expected: Expected, require_box: bool) -> Answer | None:
    boxes = last_boxes(text)
    if require_box:
        return boxes and _boxed(text, boxes)
    if boxes is None:
        statement = last_statement(text, expected.is_answer)
    elif len(text) - boxes.end > 4:
        statement = last_statement(_NEW_QUESTION.split(text[boxes.end :], 1)[0], expected.replaces_box)
    else:
        statement = None
    if statement:
        return Answer(tuple(statement.texts), "statement", statement.below, has_alternatives=len(statement.texts) > 1)
    return boxes and _boxed(text, boxes)


def _boxed(text: str, boxes: Boxes) -> Answer:
    """The boxes' contents, with any guess that stands beside them, unless the text around them denies them."""
    before, after = text[max(0, boxes.start - 40) : boxes.start], text[boxes.end : boxes.end + 600]
    if not boxes.contents or (_MAY_DENY.search(before) and DENIES_NEXT.search(before)) or DENIES_LAST.match(after):
        return Answer((), "box")
    contents = list(boxes.contents)
    # "\boxed{\frac12} or 50" may say one thing twice, but two whole numbers are two guesses.
    is_whole = contents[-1].lstrip("-").isalnum()
    if (guess := _GUESS_AFTER.match(after)) and (is_whole or not guess["whole"]):
        contents.append((guess["doubted"] or guess["whole"] or guess["name"]).rstrip(".)"))
    if is_whole and (" or" in before or "或" in before) and (guess := _GUESS_BEFORE.search(before)):
        contents.insert(0, guess[1])
    has_alternatives = len(contents) > len(boxes.contents) or (len(contents) > 1 and boxes.has_alternatives)
    return Answer(tuple(contents), "box", after.partition("\n")[0], has_alternatives)
