"""Which options of a multiple-choice question a response picks."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from mindspeed_reward.scorers.answers.finding import Answer, Expected, find_answer, without_special_tokens
from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, CORRECTION, DENIES_LAST, DENIES_NEXT, DOUBT, OR

# Only the end of a longer response is searched for a pick that has no marker.
_WINDOW = 20_000
_LONGEST_STATEMENT = 600
# Without the options' texts, a run of capitals is a list of picks only up to this letter. "DNA" is a word.
_USUAL_LETTERS = "ABCDEFGHIJ"

_STYLING = re.compile(r"\\(?:text[a-z]{0,6}|math[a-z]{2}|mbox|boxed|fbox|left|right|q?quad)\b|\\[()\[\]]|[{}$*`\"“”]")
_SPACING = re.compile(r"(?:\\[ ,;:!]|[~ \t])+")
_FILLER = (
    r"(?i:(?:therefore|thus|clearly|most likely|likely|probably|either|both|the|options?|choices?|letters?|选项)"
    r"[ ,:]*){0,6}"
)
# "A" and "I" are also words, and a letter may be a variable, or start a name as in "T-cell" and "E. coli".
_BARE = (
    r"(?![AI] (?!(?:or|and|is|because|since|as|but|maybe)\b)[a-z])(?P<bare>[A-Z])"
    r"(?![A-Za-z\d'’^_]|-\w|\.[A-Za-z]\.| ?[=+<>\\])"
)
_LETTER = rf"(?:[(\[【'] ?(?P<enclosed>[A-Za-z]) ?[)\]】']|{_BARE}\)?|(?P<small>[a-z])(?:\)|(?=\.?\Z| or [a-z]\b)))"
_FIRST = re.compile(rf"[\s:>#-]*(?:\[(?=[\['A-Z](?!\])))?{_FILLER}{_LETTER}")
_RUN = re.compile(rf"[\s:(\[【]*{_FILLER}([A-Z]{{2,10}})(?=[)\]】]?(?:[.,;]|\Z| [(<]))")

# The ways in which more letters follow the first.
_NEXT = re.compile(rf"(?:[ ,;/&|、(]|\band\b|[和与]|(?i:{OR}|{DOUBT})){{0,12}}?{_FILLER}{_LETTER}")
_LATER = re.compile(rf"(?<![A-Z] )(?<!\([A-Z]\) )(?i:{OR}|{DOUBT})[ ,:]*(?:it is |it's )?{_FILLER}{_LETTER}")
_ALSO = re.compile(rf"(?<![\w(]){_LETTER} (?:is also|also|{DOUBT}) ?(?:correct|right|possible|works|valid)")
_LISTED = re.compile(r"(?:[,;]| and) (?:\((?P<enclosed>[A-Z])\)|(?P<bare>[A-Z])[).:]) (?!is\b|are\b|was\b)")
_RANGE = re.compile(r" ?(?:[-\u2013\u2014+]|to|through) ?\(?([A-Z])\)?\.?\Z")
# "B, and C is a distractor" picks only B.
_DISCUSSED = re.compile(
    r"(?:(?:,? and|,) \(?[A-Z]\)?)* (?:is|are|was|does|would|has|fails)\b(?! also| (?:all |both )?(?:correct|possible))"
    r"|[、A-Z]*(?:选?项)?[均都]?(?:错|不)"
)

# The ways to pick with no marker before the letter.
_LABEL = re.compile(r"[ >#-]*(?:(?i:option|choice) )?(?:(?:\(|\[+)([A-Za-z])[)\]]|([A-Z])(?:[).:]|\Z)|([a-z])[).]?\Z)")
_NAMED = r"(?:\([A-Z]\)|[A-Z]\b)"
_PRAISED = re.compile(
    rf"(?<![\w(])((?:{_NAMED}(?:,? and|,) ){{0,9}}{_NAMED})\** (?:is|are) "
    r"(?:correct|right|the answers?|the (?:correct|right|best) [aoc]\w+)\b(?! only| if)"
)
_ENDING = re.compile(
    rf"(?:\b(?i:is|be|it's|so|thus|therefore|hence)[,:]?|[.:]) (?:option |choice )?(?P<last>{_NAMED})\.?\Z"
    r"|\b(?:correspond(?:s|ing)? (?:to|with)|match(?:es|ing)|(?:which|that|this|it) is|closest to|gives|leaves|"
    rf"(?:aligns?|agrees?|consistent) with)(?: (?:answer|option|choice)){{1,2}} (?P<option>{_NAMED})"
    rf"|\b(?i:so|thus|therefore|hence),? (?:option|choice) (?P<praised>{_NAMED}) (?:fits|matches|is (?:the )?best)"
    r"|(?:对应|即|符合)的?是?选项 ?(?P<chinese>[A-Z])(?![A-Za-z])"
)


class Pick(NamedTuple):
    """The options that a response ends by standing for."""

    # In alphabetical order. It is empty if the response picks none.
    letters: str
    # Whether it offers them as alternatives, as in "A or C".
    is_hedged: bool
    answer: Answer


def find_pick(text: str, options: Sequence[str] = (), require_box: bool = False) -> Pick:
    options = [_comparable(_plain(option)) for option in options]

    def picks(statement: str) -> bool:
        return bool(_read(_plain(statement), options))

    expected = Expected(is_answer=picks, replaces_box=picks)
    answer = find_answer(_PRAISED.sub(_as_correction, text) if "rrect" in text else text, expected, require_box)
    letters = _letters_in(answer, options)
    # A box with a value in it, or a response with no marker, may pick in other words.
    if not letters and answer.texts and answer.source in ("box", "text") and not require_box:
        rest = _plain(without_special_tokens(text[-_WINDOW:]))
        stated = find_answer(_PRAISED.sub(r"the answer is \1", rest), expected)
        if stated.source == "statement":
            answer, letters = stated, _letters_in(stated, options)
        elif letters := _unmarked(rest, options):
            answer = Answer((rest.rpartition("\n")[2],), "text")
    written = " ".join([*answer.texts, answer.after if answer.source == "box" else ""])
    is_hedged = answer.has_alternatives or ALTERNATIVE.search(written[:_LONGEST_STATEMENT].partition(". ")[0])
    is_hedged = is_hedged or _LATER.search(_plain(written))
    return Pick("".join(sorted(set(letters))), len(set(letters)) > 1 and bool(is_hedged), answer)


def _as_correction(praise: re.Match[str]) -> str:
    """ "B is correct" replaces a stated answer only after words such as "wait", as it may only discuss option B."""
    before = praise.string[max(0, praise.start() - 60) : praise.start()]
    return f"the answer is {praise[1]}" if CORRECTION.search(before) and "wrong" not in before else praise[0]


def _letters_in(answer: Answer, options: list[str]) -> list[str]:
    if answer.source == "text":
        return []
    letters = []
    for text in map(_plain, answer.texts):
        is_paragraph = "\n" in text and answer.source != "box"
        letters += (not is_paragraph and _read(text, options)) or _unmarked(text, options)
    if not letters:
        return []
    after = _plain(answer.after[:_LONGEST_STATEMENT])
    if answer.source == "box":
        return letters + _added(f" {after}")
    # A bare list goes on below, where a discussion of the other options would have more to say.
    for line in after.split("\n"):
        label = _LABEL.match(line)
        if not label or _comparable(line[label.end() :]) not in ("", *options):
            break
        letters.append(_letter(label))
    return letters


def _unmarked(text: str, options: list[str]) -> list[str]:
    """A letter that opens the first or the last line, or that the last sentence arrives at."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        return []
    labels = [_LABEL.match(line) for line in lines]
    is_list = len({_letter(label) for label in labels if label}) > 1
    for index, neighbour in ((-1, -2), (0, 1)):
        label = labels[index]
        # After or before a list of the options, only a letter that stands alone is a choice.
        is_alone = label and not lines[index][label.end() :].strip(". ")
        if label and (not is_list or (is_alone and not _LABEL.fullmatch(lines[neighbour]))):
            return _read(lines[index], options)
    last = lines[-1][-_LONGEST_STATEMENT:]
    if endings := list(_ENDING.finditer(last)):
        standing = [ending for ending in endings if not _is_denied(ending)]
        return [letter for ending in standing for letter in (_letter(ending), *_added(last[ending.end() :]))]
    letters = _read(lines[0], options) if len(lines) == 1 else []
    is_plain = len(letters) > 1 or _comparable(lines[0]) in options or re.match(r". because", lines[0])
    return letters if is_plain else []


def _is_denied(ending: re.Match[str]) -> bool:
    before, after = ending.string[: ending.start()], ending.string[ending.end() :]
    is_negated = DENIES_NEXT.search(before) or DENIES_NEXT.search(ending.string[: ending.start(ending.lastindex or 0)])
    return bool(is_negated or DENIES_LAST.match(re.sub(r"\A,? (?:which|but (?:that|this|it))", "", after)))


def _read(statement: str, options: list[str]) -> list[str]:
    """The letters that a statement opens with, or the letter of the option that it spells out."""
    spelled = _comparable(statement)
    statement = statement[:_LONGEST_STATEMENT]
    known = ascii_uppercase[: len(options)]
    first = _FIRST.match(statement)
    is_label = first and len(spelled.strip("()")) == 1 and _letter(first) in known
    if options.count(spelled) == 1 and not is_label:
        return [known[options.index(spelled)]]
    run = _RUN.match(statement)
    if run and len(set(run[1])) == len(run[1]) and set(run[1]) <= set(known or _USUAL_LETTERS):
        return [*run[1], *_added(statement[run.end() :])]
    if not first or DENIES_LAST.match(statement, first.end()):
        return []
    letter, rest = _letter(first), statement[first.end() :]
    described = _comparable(rest)
    if described and described in options:  # "(A) Jupiter" picks two options if Jupiter is B.
        is_own = letter in known and options[known.index(letter)] == described
        return [letter] if is_own else [letter, known[options.index(described)]]
    if first[0].endswith(")"):
        following = chr(ord(letter) + 1)
        if re.search(rf" \(?{re.escape(following)}[).] (?!is\b|are\b|was\b)", rest.partition(". ")[0]):
            return [letter, following, *_added(rest)]  # "A) Mars B) Jupiter"
        if re.match(r" (?:[Bb]oth |[Ee]ither )?[A-Z](?:,| and| or) [A-Z]\b", rest):
            return [letter]  # The option's own text, as in "(D) A and B".
    if last := _RANGE.match(rest):
        return [letter, *map(chr, range(ord(letter), ord(last[1]))), last[1]]
    return [letter, *_added(rest)]


def _added(rest: str) -> list[str]:
    """Letters that are offered after the first."""
    letters = []
    position = 0
    while (following := _NEXT.match(rest, position)) and not _DISCUSSED.match(rest, following.end()):
        letters.append(_letter(following))
        position = following.end()
    return letters + [_letter(match) for pattern in (_LATER, _ALSO, _LISTED) for match in pattern.finditer(rest)]


def _letter(match: re.Match[str]) -> str:
    return next(group for group in match.groups() if group).strip("()").upper()


def _plain(text: str) -> str:
    """Without typesetting."""
    text = unicodedata.normalize("NFKC", text).replace("。", ". ").replace("\r", "")
    return _SPACING.sub(" ", _STYLING.sub("", text)).strip()


def _comparable(text: str) -> str:
    return re.sub(r"\A(?:[ :,)]|[.-] )+", "", text).rstrip(". ").casefold()
