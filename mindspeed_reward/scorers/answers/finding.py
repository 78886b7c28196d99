"""Finding a response's final answer, for `math`, `choice` and `qa`. Every search takes linear time."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER, Boxes, last_boxes
from mindspeed_reward.scorers.answers.hedges import DENIES_LAST, DENIES_NEXT, DOUBT, OR
from mindspeed_reward.scorers.answers.json_fields import answer_field
from mindspeed_reward.scorers.answers.statements import last_statement
from mindspeed_reward.scorers.answers.tags import tagged_answers

Source = Literal["tag", "json", "box", "statement", "text"]

# What a trainer leaves in when it decodes without skipping special tokens.
_SPECIAL_TOKEN = re.compile(r"<[|｜](?!(?:begin|end)_of_(?:box|solution))[\w▁]{1,30}[|｜]>|</s>|<eo[ase]>")
_NEW_QUESTION = re.compile(r"^\W{0,4}(?:Question|Problem|Q|Human|User|问题)\W{0,2}\d{0,3}[:：]", re.MULTILINE)
# Tags of any other name hold the answer only where they end a response that marks no other.
_LAST_TAGS = re.compile(r"<(\w{1,30})>([^<>]+)</\1>\Z")
_RETRACTION = re.compile(
    r"[\s$.*\\)\]]{0,20}(?:(?:wait|no|but|actually|oops|hmm)[,.!]? ){0,3}(?:that|this)(?: answer)?(?: is| was|'s) "
    r"(?:wrong|incorrect|a mistake|not (?:right|correct))[.,;:!]",
    re.IGNORECASE,
)
_SHORT_NAME = re.compile(r"[^\sa-z,][^\s,]*(?: [^\s,]+){0,3}")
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
    # Whether it has several parts, so that each box of one sentence may hold one.
    has_parts: bool = False
    # Whether it has several lines, as a grid has, so that it goes on to the end of its paragraph.
    has_lines: bool = False


# A short name replaces a box. "The answer is based on the first passage" does not.
ANY_TEXT = Expected(is_answer=bool, replaces_box=lambda text: _SHORT_NAME.fullmatch(text) is not None)


def without_special_tokens(text: str) -> str:
    return _SPECIAL_TOKEN.sub("\n", text)


def find_answer(text: str, expected: Expected, require_box: bool = False) -> Answer:
    """The answer in tags, a JSON field, a box or a stated conclusion, in that order, or else the whole text."""
    if "<" in text or "[/" in text:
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
    if marked := _marked(text, expected, require_box):
        return marked
    if require_box or not text:
        return Answer((), "text")
    if text.endswith(">") and (tagged := _LAST_TAGS.search(text[-LONGEST_ANSWER:])):
        return Answer((tagged[2].strip(),), "tag")
    return Answer((_last_block(text) if expected.has_lines else text,), "text")


def _last_block(text: str) -> str:
    """The last fenced block, or else the lines after the last one that introduces them."""
    if len(fenced := text.rsplit("```", 2)) == 3:
        return fenced[1].partition("\n")[2].strip()
    return text.rpartition(":\n")[2].strip()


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
    boxes = last_boxes(text, expected.has_parts)
    if require_box:
        return boxes and _boxed(text, boxes)
    statement = None
    if boxes is None:
        statement = last_statement(text, expected.is_answer, expected.has_lines)
    elif len(text) - boxes.end > 4:
        # A base model may run on into a question of its own.
        rest = _NEW_QUESTION.split(text[boxes.end :], 1)[0]
        if retraction := _RETRACTION.match(rest):
            rest = rest[retraction.end() :].strip()
            return _marked(rest, expected, require_box) or Answer((rest,) if rest else (), "text")
        statement = last_statement(rest, expected.replaces_box, expected.has_lines, is_after_box=True)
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
