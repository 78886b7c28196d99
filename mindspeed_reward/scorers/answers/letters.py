"""Which option of a multiple-choice question a response picks."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from mindspeed_reward.scorers.answers.boxes import MOST_CANDIDATES, last_boxes
from mindspeed_reward.scorers.answers.conclusion import SPECIAL_TOKEN, tagged_answers
from mindspeed_reward.scorers.answers.hedges import DENIES_LAST, DENIES_NEXT, DOUBT, OR, side_by_side

_WINDOW = 20_000
_LONGEST_STATEMENT = 600
_STYLING = re.compile(r"\\(?:text[a-z]{0,6}|math[a-z]{2}|mbox|boxed|fbox|left|right|q?quad)\b|\\[()\[\]]|[{}$*`\"“”]")
_SPACING = re.compile(r"(?:\\[ ,;:!]|[~ \t])+")
_MARKER = re.compile(
    r"(?:answer|(?:correct|best|right|final|my) (?:option|choice|letter))(?: to (?:the|this) question)?"
    r"(?: (?:is|would be|must be|should be|will be)\b ?:?| ?[:=]| [-–—] | ?\n)"
    r"|^answer (?=\(?[A-Z]\)?\.?$)|^ ?(?:choice|option) ?:|####"
    r"|\b(?:I|we)(?:'ll|'d| will| would)? (?:choose|pick|select|go with)\b:?"
    r"|(?:答案|正确选项|正确的选项)(?:应该|应)?[是为选]? ?:?|[故应]选择?:?|(?:^|所以|因此|,)选择?",
    re.IGNORECASE | re.MULTILINE,
)
_PRAISED = re.compile(
    r"(?<![\w(])(?:\([A-Z]\)|[A-Z]) is (?:correct|right|the answer|the (?:correct|right|best) [aoc]\w+)\b"
)
_FILLER = (
    r"(?i:(?:therefore|thus|clearly|most likely|likely|probably|either|both|the|option|choice|letter|选项)[ ,:]*)*"
)
# "A" and "I" are also words, and a letter may be a variable, or start a name as in "T-cell" and "E. coli".
_BARE = (
    r"(?![AI] (?!(?:or|and|is|because|since|as|but|maybe)\b)[a-z])(?P<bare>[A-Z])"
    r"(?![A-Za-z\d'’^_]|-\w|\.[A-Za-z]\.| ?[=+<>\\])"
)
_LETTER = rf"(?:[(\[【'] ?(?P<enclosed>[A-Za-z]) ?[)\]】']|{_BARE}\)?|(?P<small>[a-z])(?:\)|(?=\.?\Z| or [a-z]\b)))"
_FIRST = re.compile(rf"[\s:>#-]*(?:\[(?=\[))?{_FILLER}{_LETTER}")
_NEXT = re.compile(rf"(?:[ ,;/&|、(]|\band\b|[和与]|(?i:{OR}|{DOUBT}))*?{_FILLER}{_LETTER}")
_LATER = re.compile(rf"(?<![A-Z] )(?<!\([A-Z]\) )(?i:{OR}|{DOUBT})[ ,:]*(?:it is |it's )?{_FILLER}{_LETTER}")
_ALSO = re.compile(rf"(?<![\w(]){_LETTER} (?:is also|also|{DOUBT}) ?(?:correct|right|possible|works|valid)")
_LISTED = re.compile(r"(?:[,;]| and) (?:\((?P<enclosed>[A-Z])\)|(?P<bare>[A-Z])[).:]) (?!is\b|are\b|was\b)")
_RANGE = re.compile(r" ?(?:[-\u2013\u2014+]|to|through) ?\(?([A-Z])\)?\.?\Z")
_DISCUSSED = re.compile(
    r"(?:(?:,? and|,) \(?[A-Z]\)?)* (?:is|are|was|does|would|has|fails)\b(?! also| (?:all |both )?(?:correct|possible))"
)
_LABEL = re.compile(r"[ >#-]*(?:(?i:option|choice) )?(?:(?:\(|\[+)([A-Za-z])[)\]]|([A-Z])(?:[).:]|\Z)|([a-z])[).]?\Z)")
_ENDING = re.compile(
    r"(?:\b(?i:is|be|it's|so|thus|therefore|hence)[,:]?|[.:]) (?:option |choice )?(\([A-Z]\)|[A-Z])\.?\Z"
)
_SUPPOSING = re.compile(r"\b(?:if|whether|unless|suppose)\b[^.,;\n]*\Z|\b(?:wrong|incorrect) \Z", re.IGNORECASE)


class _Statement(NamedTuple):
    start: int
    end: int
    letters: list[str]


def chosen_letters(text: str, options: Sequence[str] = (), require_box: bool = False) -> list[str]:
    """The letters that a conclusion ends by standing for. More than one is a hedge."""
    options = [_comparable(_plain(option)) for option in options]
    if tagged := tagged_answers(text):
        found = [_chosen(answer, options, require_box, tagged=True) for answer in tagged]
        return list(dict.fromkeys(letter for letters in found for letter in letters))
    return _chosen(text, options, require_box, tagged=False)


def _chosen(text: str, options: list[str], require_box: bool, tagged: bool) -> list[str]:
    text = text[-_WINDOW:]
    boxed: list[str] = []
    if boxes := last_boxes(text):
        if not boxes.contents:
            return []
        boxed = [letter for content in boxes.contents for letter in _read(_plain(content), options)]
        before, after = _plain(text[max(0, boxes.start - 80) : boxes.start]), _plain(text[boxes.end :])
        if DENIES_NEXT.search(before) or DENIES_LAST.match(after):
            boxed = []
        elif boxed:
            # What follows the box may add to it, or replace it.
            boxed += _added(f" {after}"[:_LONGEST_STATEMENT].partition("\n")[0])
            if earlier := re.search(rf"\b([A-Z])\)?,? (?i:{OR})(?: {DOUBT})?\Z", before):
                boxed.append(earlier[1])
            return list(dict.fromkeys((not require_box and _stated(after, options)) or boxed))
    if require_box:
        return []
    text = _plain(text)
    whole = _read(text[:_LONGEST_STATEMENT], options) if tagged and "\n" not in text else []
    return list(dict.fromkeys(_stated(text, options) or whole or _unmarked(text, options)))


def _stated(text: str, options: list[str]) -> list[str]:
    """The last statement such as "The answer is (B)", with those that stand beside it."""
    letters: list[str] = []
    following = 0
    for statement in sorted(_statements(text, options), reverse=True):
        between = re.sub(r"(?i)\b(?:the|option)\b", "", text[statement.end : following])
        if letters and not side_by_side(between):
            break
        letters, following = statement.letters + letters, statement.start
    return letters


def _statements(text: str, options: list[str]) -> Iterator[_Statement]:
    for marker in list(_MARKER.finditer(text))[-MOST_CANDIDATES:]:
        rest = text[marker.end() : marker.end() + _LONGEST_STATEMENT]
        line, _, below = rest.lstrip().partition("\n")
        letters = _read(line.strip(), options)
        before = text[max(0, marker.start() - 80) : marker.start()]
        is_imagined = "would" in marker[0] and re.search(r"(?i)\b(?:if|otherwise)\b[^.\n]*\Z", before)
        if letters and not (is_imagined or _SUPPOSING.search(before) or DENIES_NEXT.search(before)):
            below = below.strip().partition("\n")[0].strip()
            # A bare list goes on below, where a discussion of the other options would have more to say.
            if (label := _LABEL.match(below)) and _is_bare(below[label.end() :], options):
                letters.append(_letter(label))
            elif re.match(f"(?i:{OR}|{DOUBT})", below):
                letters += _added(f" {below}")
            first = _FIRST.match(rest)
            yield _Statement(marker.start(), marker.end() + (first.end() if first else len(line)), letters)
    for praise in list(_PRAISED.finditer(text))[-MOST_CANDIDATES:]:
        before = text[max(0, praise.start() - 40) : praise.start()]
        if not (_SUPPOSING.search(before) or DENIES_NEXT.search(before)):
            beside = re.findall(rf"\b([A-Z])\)?,? (?:{OR}|and) (?:option )?\Z", before)
            yield _Statement(praise.start(), praise.end(), [*beside, praise[0].lstrip("(")[0]])


def _unmarked(text: str, options: list[str]) -> list[str]:
    """A letter that opens the first or the last line, or that ends the last sentence."""
    lines = [line.strip()[:_LONGEST_STATEMENT] for line in text.split("\n") if line.strip()]
    if not lines:
        return []
    labels = [_LABEL.match(line) for line in lines]
    is_list = len({_letter(label) for label in labels if label}) > 1
    for index, neighbour in ((-1, -2), (0, 1)):
        label = labels[index]
        # After or before a list of the options, only a letter that stands alone is a choice.
        alone = label and not lines[index][label.end() :].strip(". ")
        if label and (not is_list or (alone and not _LABEL.fullmatch(lines[neighbour]))):
            return _read(lines[index], options)
    if ending := _ENDING.search(lines[-1]):
        return [] if DENIES_NEXT.search(lines[-1][: ending.start(1)]) else [ending[1].strip("()")]
    letters = _read(lines[0], options) if len(lines) == 1 else []
    return letters if len(letters) > 1 or _comparable(lines[0]) in options or re.match(r". because", lines[0]) else []


def _read(statement: str, options: list[str]) -> list[str]:
    """The letters that a statement opens with, or the letter of the option that it spells out."""
    first = _FIRST.match(statement)
    spelled = _comparable(statement)
    is_label = first and len(spelled.strip("()")) == 1 and _letter(first) in ascii_uppercase[: len(options)]
    if options.count(spelled) == 1 and not is_label:
        return [ascii_uppercase[options.index(spelled)]]
    if not first or DENIES_LAST.match(statement, first.end()):
        return []
    letter, rest = _letter(first), statement[first.end() :]
    described = _comparable(rest)
    if described and described in options:
        own = options[ascii_uppercase.index(letter) :][:1]
        return [letter] if own == [described] else [letter, ascii_uppercase[options.index(described)]]
    # Options one after another, as in "A) Mars B) Jupiter".
    if re.search(rf" \(?{chr(ord(letter) + 1)}[).] (?!is\b|are\b|was\b)", rest.partition(". ")[0]) and first[
        0
    ].endswith(")"):
        return [letter, chr(ord(letter) + 1)]
    if first[0].endswith(")") and re.match(r" (?:[Bb]oth |[Ee]ither )?[A-Z](?:,| and| or) [A-Z]\b", rest):
        return [letter]  # The option's own text, as in "(D) A and B".
    return [letter, *_added(rest)]


def _added(rest: str) -> list[str]:
    """Letters that are offered after the first."""
    following = _NEXT.match(rest)
    if following and _DISCUSSED.match(rest, following.end()):
        following = None
    matches = (following, _RANGE.match(rest), _LATER.search(rest), _ALSO.search(rest), _LISTED.search(rest))
    return [_letter(match) for match in matches if match]


def _is_bare(description: str, options: list[str]) -> bool:
    return _comparable(description) in ("", *options)


def _letter(match: re.Match[str]) -> str:
    return next(group for group in match.groups() if group).upper()


def _plain(text: str) -> str:
    text = SPECIAL_TOKEN.sub("\n", unicodedata.normalize("NFKC", text)).replace("。", ". ").replace("\r", "")
    return _SPACING.sub(" ", _STYLING.sub("", text)).strip()


def _comparable(text: str) -> str:
    return re.sub(r"\A(?:[ :,)]|[.-] )+", "", text).rstrip(". ").casefold()
