"""Stated conclusions, such as "The answer is 7", "#### 7" and "故选B"."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER, MOST_CANDIDATES
from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, DENIES_NEXT, DOUBT, OR, side_by_side

_WINDOW = 2 * LONGEST_ANSWER
_MARKER = re.compile(
    # The look-ahead lets the search skip most characters.
    r"(?=[#AaCcOoLlGgPpSs答正选])(?:"
    # `####` starts a Markdown heading too, so it counts only before a number, or on the last line.
    r"(?<!#)####(?!#)(?=[ \t]{0,8}[-$\\]{0,3}\d[\d,./]{0,40}(?<!\.)"
    r"(?:\.?[ \t]{0,8}$|(?![\d.:)])[^\n]{1,80}$)|[^\n]{0,1000}\Z)"
    r"|^A:(?=[^\n]{0,200}\Z)"
    r"|(?i:(?:answers?|(?:(?<=correct )|(?<=best )|(?<=right )|(?<=final )|(?<=my )"
    r"|(?<=closest )|(?<=matching ))(?:option|choice|letter)s?)"
    r"(?: to (?:the|this) question)?\*{0,2}"
    r"(?:(?P<verb> (?:is|(?<=s )are|(?:would|must|should|will) be)\b(?: ?:)?)"
    r"| ?[:：=]| [-–—] | ?$| (?=\(?(?-i:[A-Z])\)?\.?$))"
    r"|^(?:choice|option) ?:"
    r"|(?:(?<=\bI )|(?<=\bwe )|(?<='ll )|(?<='d )|(?<=will )|(?<=would ))"
    r"(?P<pick>choose|pick|select|go with)\b:?(?=[ *]*(?:option |choice )?\(?(?-i:[A-Z])\b))"
    r"|(?:答案|正确的?选项)(?:应该|应)?(?:[是为选】\]][:：]?|[:：]| ?(?=[A-Z]))|答[:：]"
    r"|(?<![不\w])选择?(?=[ :：(（]*[A-ZＡ-Ｚ])|(?<=[故应以此题该])选择?[:：]?(?=[ (（]*[A-ZＡ-Ｚ])"
    r")",
    re.MULTILINE,
)
_DISPLAY = re.compile(r"\\\[.{0,2000}?\\\]|\$\$.{0,2000}?\$\$|```.{0,2000}?```", re.DOTALL)
_SUPPOSING = re.compile(
    r"\b(?:if|whether|unless|suppose|otherwise)\b[^.\n]*\Z|\b(?:wrong|incorrect|common) \Z|(?:如果|若)[^。\n]*\Z",
    re.IGNORECASE,
)
_CHECKING = re.compile(r"\b(?:check|verify|confirm|test)\w* (?:\w+ )?\Z|(?:检验|验证)\Z", re.IGNORECASE)
# "This answer is 100% certain" and "confidence in the answer: 9/10" are about an answer, and give none.
_RATING = re.compile(r"\b(?:this|(?:in|of|on|about) (?:the|my|our)) (?:final )?\Z", re.IGNORECASE)
# After a box, "a tempting answer is" comments on it, and does not replace it.
_COMMENTS = re.compile(r"\b(?:that|(?:an?|another|one)(?: \w+)?|tempting|naive|original|previous) \Z", re.I)
_SECOND_GUESS = re.compile(rf"(?:{OR},?(?: {DOUBT})?|alternatively,?)(?: that)?(?: the)?(?: final)? ?\Z", re.IGNORECASE)
_APPRAISAL = re.compile(
    r"(?:\w+ly |100% |also |indeed )?(?:correct|right|verified|confirmed|valid|reasonable|consistent|certain|sure)\b"
    r"(?:\W*\Z| (?:with|because|and|as|by|since)\b)",
    re.IGNORECASE,
)
_HEADING_START = re.compile(r"(?:\A|[\n#*]|final|correct)\s*\Z", re.IGNORECASE)
_OPENING_WORDS = re.compile(r"\b(?:the|final|option)\b", re.IGNORECASE)
# Lines with no words, as a grid has.
_MORE_ROWS = re.compile(r"(?:\n(?![^\n]*[^\W\d_]{2})[^\n]*[^\s][^\n]*(?=\n|\Z))+")


_SENTENCE_END = re.compile(r"[.!?] (?=[A-Z])|。")


class Statement(NamedTuple):
    # More than one if several are offered side by side. None of them if the response denies its last.
    texts: list[str]
    # The lines below the last.
    below: str


class _Marked(NamedTuple):
    # Where its marker starts, and where its first sentence ends.
    start: int
    end: int
    text: str
    below: str


def last_statement(
    text: str, is_answer: Callable[[str], bool], has_lines: bool, is_after_box: bool = False
) -> Statement | None:
    """The last stated conclusion that `is_answer` accepts, with those that stand beside it."""
    text = text[-_WINDOW:]
    found = (marked for marked in _marked(text, has_lines, is_after_box) if is_answer(marked.text))
    last = next(found, None)
    if last is None:
        return None
    texts, start = [last.text], last.start
    for earlier in found:
        if earlier.end > start or not side_by_side(_OPENING_WORDS.sub("", text[earlier.end : start])):
            break
        texts.insert(0, earlier.text)
        start = earlier.start
    before = text[max(0, start - 60) : start]
    if DENIES_NEXT.search(before) or _SECOND_GUESS.search(before):
        return Statement([], "")
    return Statement(list(dict.fromkeys(texts)), last.below)


def _marked(text: str, has_lines: bool, is_after_box: bool) -> Iterator[_Marked]:
    """What follows each marker, from the last to the first."""
    following = len(text)
    for marker in reversed(list(_MARKER.finditer(text))[-MOST_CANDIDATES:]):
        before = text[max(0, marker.start() - 60) : marker.start()]
        rest = text[marker.end() :].lstrip("*:： \t\r\n")
        display = _DISPLAY.match(rest)
        line = display[0] if display else rest.partition("\n\n" if has_lines else "\n")[0]
        if not _concludes(marker, before, line) or (is_after_box and _COMMENTS.search(before)):
            continue
        start = len(text) - len(rest)
        if start < following < start + len(line):  # Another statement follows on this line.
            line = re.sub(r"(?i)(?:the )?(?:final )?\Z", "", text[start:following], count=1)
        elif (rows := _MORE_ROWS.match(rest, len(line))) and " " in line and not re.search(r"[^\W\d_]{2}|=", line):
            line += rows[0]
        end = start + len(line)
        below = text[end : end + LONGEST_ANSWER].strip()
        if ALTERNATIVE.match(below) and following == len(text):
            line += " " + below.partition("\n")[0]
        if sentence := _SENTENCE_END.search(text, start, end):
            end = sentence.end()
        following = marker.start()
        is_emphasised = "*" in text[max(0, marker.start() - 20) : start] or line.rstrip().endswith("**")
        if stated := line.strip("* \t\r" if is_emphasised else None):
            yield _Marked(marker.start(), end, stated, below)


def _concludes(marker: re.Match[str], before: str, line: str) -> bool:
    """False for "if the answer is 6", "check answer: 7 + 3 = 10" and "this answer is correct"."""
    if _RATING.search(before):
        return False
    if marker["verb"] or marker["pick"]:
        return not (_SUPPOSING.search(before) or _APPRAISAL.match(line))
    if marker[0].rstrip("* ").lower().endswith(("answer", "answers")):  # With no colon, it must be a heading.
        return bool(_HEADING_START.search(before))
    return not _CHECKING.search(before)
