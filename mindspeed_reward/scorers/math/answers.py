"""Finding a response's final answer. This runs in the caller, so every search takes linear time."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER, MOST_CANDIDATES, Boxes, last_boxes
from mindspeed_reward.scorers.answers.conclusion import SPECIAL_TOKEN, conclusion, tagged_answers
from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, DENIES_LAST, DENIES_NEXT, DOUBT, NOT, OR

_MARKER_WINDOW = 20_000
_MARKER = re.compile(
    # The look-ahead lets the search skip most characters.
    r"(?=[#Aa答])(?:"
    # `####` starts a Markdown heading too, so it counts only before a number, or on the last line.
    r"(?<!#)####(?!#)(?=[ \t]{0,8}[-$\\]{0,3}\d[\d,./]{0,40}(?<!\.)"
    r"(?:\.?[ \t]{0,8}$|(?![\d.:)])[^\n]{1,80}$)|[^\n]{0,200}\Z)"
    r"|(?i:answer)(?:\*{0,2}[ ]?[:：]|\*{0,2}$(?<=[l#*] Answer)|(?<=l Answer)\*\*$)|(?i:answer is)\b:?"
    r"|答案[是为]?[:：]|答案[是为]|答[:：]|^A:(?=[^\n]{0,200}\Z))",
    re.MULTILINE,
)
_ENDING = 80
_ENDS_PLAINLY = re.compile(r"\n(?:####|A:|Answer:) [-$\d,.]+\Z")
_DISPLAY = re.compile(r"\\\[.{0,2000}?\\\]|\$\$.{0,2000}?\$\$", re.DOTALL)
_MATHEMATICS = re.compile(r"[\d$π∞½⅓⅔¼¾]|\\[(\[A-Za-z]|\bpi\b")
_OPENS_WITH_VALUE = re.compile(r"(?:[-−+(\[√$]|\\[(\[]|\s)*(?:[\dπ]|\\(?!approx|text)[a-z$]|pi\b|sqrt|[a-z] ?[-=+^<>])")
_VERDICTS = ("correct", "right", "verified", "confirmed", "valid", "reasonable")
_ASIDE = re.compile(
    r"\b(?:if|whether|unless|suppose|otherwise|wrong|incorrect|common)\b[^.\n]*\Z|如果|若", re.IGNORECASE
)
_CHECKING = re.compile(r"\b(?:check|verify|confirm|test)\w* (?:\w+ )?\Z|检验|验证", re.IGNORECASE)
# "I do not think the answer is 7" and "or maybe the answer is 7" are read with their opening words.
_UNDERMINING = re.compile(
    rf"(?:(?:not|n't) think|false that|{OR},?(?: {DOUBT})?|alternatively,?)(?: that)?(?: the)?(?: final)? ?\Z",
    re.IGNORECASE,
)
_NEW_QUESTION = re.compile(r"^\W{0,4}(?:Question|Problem|Q|Human|User|问题)\W{0,2}\d{0,3}[:：]", re.MULTILINE)
_GIVES_UP = re.compile(rf"{NOT}|\b(?:unsure|unable|no idea)\b|不知道|无法", re.IGNORECASE)
_MAY_DENY = re.compile("[Nn][Oo'’][Tt]|never|than|不")  # Quick to rule out, as every box is asked.
_GAP = r"[\s$*,，(]{0,8}(?:\\[()\[\]][\s,(]{0,4})?"
_GUESS_AFTER = re.compile(
    rf"{_GAP}(?:\.? ?(?:{OR}|but it|it)?,? ?{DOUBT}{_GAP}(-?[\d\\][^\s$]{{0,40}})|{OR}{_GAP}(-?\d+)[$)]*\.?(?:\n|\Z))",
    re.IGNORECASE,
)
_GUESS_BEFORE = re.compile(rf"(?<![\w.{{}}/^])(-?\d+){_GAP}{OR} ?{DOUBT}?{_GAP}\Z", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"(-?)(?:\\?\$)?([1-9]\d{0,2}(?:,\d{3}){1,9}|\d{1,30})(\.\d{1,5})?", re.ASCII)


@dataclass(frozen=True)
class Answer:
    text: str
    # A box holds mathematics alone. A marked or bare answer may be a sentence.
    source: Literal["box", "marker", "bare"]


def find_answer(turn: str, require_box: bool = False, in_words: bool = False) -> Answer | None:
    """The answer that a turn stands by: its last, and from outside its reasoning if there is one there.

    `in_words` is for a question whose answer is a word, so that a line with no number in it may be one.
    """
    text = conclusion(turn)
    if text is None:
        return None
    if "<" in text:
        text = SPECIAL_TOKEN.sub("\n", text)
        if tagged := tagged_answers(text):
            answers = [_in_tags(content, require_box, in_words) for content in tagged]
            if len(answers) > 1:
                return Answer(" or ".join(answer.text for answer in answers if answer)[:LONGEST_ANSWER] or "?", "box")
            if answers[0] or not require_box:
                return answers[0]
    boxes = last_boxes(text)
    if boxes or require_box:
        if boxes is None and (boxes := last_boxes(turn)):
            text = turn
        return boxes and _after_boxes(text, boxes, require_box)
    return _marked(text, in_words) or _bare(text, in_words) or _in_reasoning(turn, text) or _short(text)


def plain_number(text: str) -> Decimal | None:
    """The value of `18`, `-0.5` or `$1,200.00`, which are most answers and need no further reading."""
    match = _PLAIN_NUMBER.fullmatch(text)
    return Decimal(f"{match[1]}{match[2].replace(',', '')}{match[3] or ''}") if match else None


def stated_answer(text: str, in_words: bool = False) -> Answer | None:
    """The answer in a box or after a marker."""
    boxes = last_boxes(text)
    return _after_boxes(text, boxes, False) if boxes else _marked(text, in_words)


def _in_tags(content: str, require_box: bool, in_words: bool) -> Answer | None:
    if boxes := last_boxes(content):
        return _after_boxes(content, boxes, require_box)
    if require_box:
        return None
    is_statement = len(content) <= 200 and ("\n" not in content or not re.search("[A-Za-z]{4} ", content))
    return _marked(content, in_words) or (Answer(content, "marker") if is_statement else _bare(content, in_words))


def _in_reasoning(turn: str, text: str) -> Answer | None:
    reasoning = turn.rpartition("</think>")[0]
    if not reasoning or _GIVES_UP.search(text[-LONGEST_ANSWER:]) or re.fullmatch(r"\W*[A-Za-z]\W*", text[:20]):
        return None
    return stated_answer(reasoning) or _bare(reasoning, False)


def _after_boxes(text: str, boxes: Boxes, require_box: bool) -> Answer | None:
    """The boxes' answer, unless the text around them denies it, adds a guess to it, or goes on to another."""
    if not boxes.contents:
        return None
    before, after = text[max(0, boxes.start - 40) : boxes.start], text[boxes.end :]
    after = after if after.strip("$\\)].。* \n") else ""
    if after and not require_box and (later := _marked(_NEW_QUESTION.split(after, 1)[0], False, after_box=True)):
        return later
    if (_MAY_DENY.search(before) and DENIES_NEXT.search(before)) or (after and DENIES_LAST.match(after)):
        return None
    contents = list(boxes.contents)
    # "\boxed{\frac12} or 0.5" says one thing twice, but two whole numbers are two guesses.
    is_whole = contents[-1].lstrip("-").isdigit()
    if after and (guess := _GUESS_AFTER.match(after)) and (guess[1] or is_whole):
        contents.append((guess[1] or guess[2]).rstrip(".)"))
    if is_whole and (" or" in before or "或" in before) and (guess := _GUESS_BEFORE.search(before)):
        contents.insert(0, guess[1])
    return Answer(", ".join(contents)[:LONGEST_ANSWER], "box")


def _marked(text: str, in_words: bool, after_box: bool = False) -> Answer | None:
    text = text[-_MARKER_WINDOW:].rstrip()
    # Most responses end on their marker and a number, and need no search from the start.
    start = len(text) - _ENDING if not after_box and _ENDS_PLAINLY.search(text[-_ENDING // 2 :]) else 0
    markers = list(_MARKER.finditer(text, max(0, start)))[-MOST_CANDIDATES:]
    while markers:
        marker = markers.pop()
        answer, below = _statement(text, marker)
        if not answer:
            continue
        is_sentence = marker[0].lower().endswith("is")
        before = text[max(0, marker.start() - 60) : marker.start()]
        if (is_sentence or not before.endswith("\n")) and (_ASIDE if is_sentence else _CHECKING).search(before):
            continue
        if after_box and not _OPENS_WITH_VALUE.match(answer):
            continue
        if not answer[0].isdigit() and not _MATHEMATICS.search(answer) and not in_words:
            # "Let me see if the answer is sensible" and "Answer: Let us work it out" state nothing.
            is_remark = is_sentence or answer.count(" ") > 3 or answer.endswith(":")
            if (is_remark and below) or answer.lower() in _VERDICTS:
                continue
        if in_words and is_sentence and markers and answer.lower() in _VERDICTS:
            continue
        if is_sentence and (opening := _UNDERMINING.search(before)):
            answer = f"{re.sub(r'^n.t', 'not', opening[0])}{marker[0]} {answer}"
        if below and ALTERNATIVE.match(below):
            answer += " " + below.partition("\n")[0]
        if markers and markers[-1][0] == marker[0]:  # One answer line straight after another.
            earlier, rest = _statement(text[: marker.start()], markers[-1])
            if earlier != answer and _OPENS_WITH_VALUE.match(earlier) and rest.lower() in ("", "or", "the"):
                answer = f"{earlier} or {answer}" if len(earlier) < 20 and " " not in earlier else answer
        return Answer(answer[:LONGEST_ANSWER], "marker")
    return None


def _statement(text: str, marker: re.Match[str]) -> tuple[str, str]:
    """The line or the displayed formula that follows a marker, and the text below that."""
    rest = text[marker.end() :].lstrip("* \t\r\n")
    display = _DISPLAY.match(rest)
    line = display[0] if display else rest.partition("\n")[0]
    return _trimmed(line), rest[len(line) :].strip()


def _bare(text: str, in_words: bool) -> Answer | None:
    if in_words:
        last = text.rpartition("\n")[2][-LONGEST_ANSWER:]
    else:
        paragraphs = text[-LONGEST_ANSWER:].split("\n\n")
        last = next((paragraph for paragraph in reversed(paragraphs) if _MATHEMATICS.search(paragraph)), "")
    return Answer(_trimmed(last), "bare") if _trimmed(last) else None


def _short(text: str) -> Answer | None:
    """A response that is nothing but `x + y` or `twelve`."""
    text = _trimmed(text)
    return Answer(text, "bare") if 0 < len(text) <= 50 else None


def _trimmed(text: str) -> str:
    return text.strip().strip("*").rstrip(".。").strip("* \t\r")[:LONGEST_ANSWER]
