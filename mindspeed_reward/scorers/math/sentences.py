"""Picks the value that a sentence gives as its answer: the 48 of "There are 48 chairs in 8 rows"."""

import re
from dataclasses import dataclass, field

from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, DENIES_LAST, DENIES_NEXT, DOUBT, NOT
from mindspeed_reward.scorers.math.lexer import Token
from mindspeed_reward.scorers.math.parsing import RELATION_SIGNS, as_text, read_value, split
from mindspeed_reward.scorers.math.quantities import unit_length, unit_words
from mindspeed_reward.scorers.math.units import DIRECTIONS, SMALL_NUMBERS, changes_value, is_common_symbol, read_measure
from mindspeed_reward.scorers.math.values import Relation, Set, Text, Value

# Brackets that are nested deeper are not read, so that a run of them takes linear time.
_DEEPEST = 12
_PUNCTUATION = frozenset([*',.;:?\n"#', "…"])
_OPERATORS = frozenset("+-*/") | RELATION_SIGNS
# Where the phrase that names a number's unit ends.
_LINKS_TEXT = """
a an the and but or so if as at by for from in into of on to with when while since because that which is are was were
be will would can could may might has have had not each every per out after before left more
"""
_LINKS = frozenset(_LINKS_TEXT.split())
_BOUND_BEFORE = re.compile(
    r"(?:\b(?:(?:more|less|fewer|greater|larger|smaller|bigger) than(?: or equal to)?"
    r"|above|below|over|under|twice|(?:half|root|square|cube) of)|大于|小于|超过|不到)\Z",
    re.IGNORECASE,
)
_CHANGED_AFTER = re.compile(
    rf"or (?:{DOUBT} )?(?:more|less|fewer|greater|higher|lower|above|below|not|something|{'|'.join(SMALL_NUMBERS)})\b"
    r"|and an? (?:half|third|quarter)|的(?:平方|立方|倒数|一半|相反数)",
    re.IGNORECASE,
)
_LISTING = re.compile(r"(?:, )?(?:and|和|与|且)|[,;]|to|[到至]|\n")
_CONCLUDING = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|has|have|gets?|makes?|needs?|(?:total|profit) of)|[是为有得])\Z"
)
_SETS_THE_SCENE = re.compile(r"\b(?:with|for|in|after|if|since|when|at|step|first|of|from)\b|[^\x00-\x7f]{2}")
_GUESS_OPENS = re.compile(rf"(?:{DOUBT}|\b(?:otherwise|else|unless))(?: ,| it| is| it's)*\Z", re.IGNORECASE)
_GUESS_ENDS = re.compile(rf"(?:is also|also|{DOUBT}) (?:possible|right|correct|works|valid)|otherwise", re.IGNORECASE)
_RESTATES = re.compile(r"\b(?:about|approximately|roughly|equivalently)\b|约")


@dataclass
class _Term:
    """A formula in a sentence, with its unit and the words on either side."""

    formula: list[Token]
    unit: list[Token]
    before: list[str]
    after: list[str] = field(default_factory=list)

    def is_denied(self) -> bool:
        return bool(DENIES_NEXT.search(_joined(self.before[-6:])) or DENIES_LAST.match(_joined(self.after[:6])))

    def is_qualified(self) -> bool:
        """Whether its words make it something else: "not 7", "more than 7", "7 or more"."""
        is_bound = _BOUND_BEFORE.search(_joined(self.before[-5:])) or _CHANGED_AFTER.match(_joined(self.after[:6]))
        return self.is_denied() or bool(is_bound)

    def measure(self) -> object:
        return read_measure(unit_words(self.unit))[0].measure


def value_in_sentence(tokens: list[Token], is_marked: bool) -> Value | None:
    """The value, or the set of them if the sentence lists or offers several. None if it denies or only bounds it.

    After a marker such as "Answer:", the value is the first. In a response with no marker, it is the last.
    """
    terms = _terms(tokens)
    # A lone letter names what was asked for, as in "12 is the value of x".
    terms = [term for term in terms if len(term.formula) > 1 or term.formula[0].kind != "letters"] or terms
    if not terms:
        return None
    first = last = _main_term(terms, is_marked)
    while last + 1 < len(terms) and _go_together(terms[last], terms[last + 1], is_marked):
        last += 1
    while first > 0 and _go_together(terms[first - 1], terms[first], is_marked):
        first -= 1
    chosen = terms[first : last + 1] + list(filter(_is_another_guess, terms[last + 1 :] if is_marked else []))
    if any(term.is_qualified() for term in chosen):
        return None
    values = [_term_value(term) for term in chosen]
    if len(values) == 1:
        return values[0]
    joins = _joined([word for term in chosen[1:] for word in term.before])
    return Set(tuple(values), "or" if ALTERNATIVE.search(joins) else "and" if re.search("and|且", joins) else ",")


def words_in_sentence(text: str, tokens: list[Token]) -> list[Text]:
    """The words that a sentence stands by: "Yes, because 3 > 2", "So it points east" or "on a **Monday**"."""
    if ALTERNATIVE.search(text):
        return []
    texts = [token.text for token in tokens]
    found = []
    end = next((index for index, word in enumerate(texts) if word in (*",.;:(", "because", "since", "as")), 0)
    reason = _joined(texts[end + 1 :])
    if end and reason.count(" ") >= 1 and not DENIES_LAST.match(reason) and not re.match(r"(?:and )?\w+ [,.]", reason):
        found.append(as_text(tokens[:end]))
    start = max((index for index, word in enumerate(texts) if word in ("is", "are", "be", "was", *"是为:")), default=0)
    if start and not DENIES_NEXT.search(_joined(texts[: start + 1][-6:])):
        found.append(as_text(tokens[start + 1 :]))
    bold = re.findall(r"\*\*([^*]+)(?:\*\*|\Z)", text)
    if len(bold) == 1 and not re.search(f"(?i){NOT}", text):
        found.append(as_text([Token("word", word) for word in bold[0].rstrip(".").split()]))
    return found


def count_terms(tokens: list[Token]) -> int:
    return sum(len(term.formula) > 1 or term.formula[0].kind != "letters" for term in _terms(tokens))


def _joined(words: list[str]) -> str:
    return re.sub(r"(?<=[^\x00-\x7f]) (?=[^\x00-\x7f])", "", " ".join(words))


def _terms(tokens: list[Token]) -> list[_Term]:
    terms: list[_Term] = []
    words: list[str] = []
    index = 0
    while index < len(tokens):
        end = _formula_end(tokens, index)
        formula = tokens[index:end]
        if not any(token.kind != "sign" or token.text in "π∞∅ℝ" for token in formula):
            end = max(end, index + 1)
            words += [token.text for token in tokens[index:end]]
            index = end
            continue
        index = end + _phrase_length(tokens[end : end + 12])
        if formula[0].text == "-" and formula[1].spaced and not formula[0].in_math and words:  # A dash, or a bullet.
            formula = formula[1:]
        terms.append(_Term(formula, tokens[end:index], words))
        words = terms[-1].after
    return terms


def _formula_end(tokens: list[Token], start: int) -> int:
    """Where the formula ends that begins at `start`: before a word, punctuation, or a bracket with words in it."""
    opened: list[int] = []
    end = start
    while end < len(tokens) and len(opened) <= _DEEPEST:
        token, previous = tokens[end], tokens[end - 1]
        text = token.text
        following = tokens[end + 1] if end + 1 < len(tokens) else Token("word", "")
        is_inside = bool(opened) or (token.in_math and previous.in_math and following.in_math and end > start)
        if token.kind == "word" and not (opened and token.in_math):
            break
        is_ratio = text == ":" and previous.kind == following.kind == "number" and token.spaced == following.spaced
        if text in _PUNCTUATION and not (is_ratio or (is_inside and text in ",;:\n")):
            break
        if text == "!" and not token.in_math and (following.kind == "word" or following.text == "\n"):
            break
        if text in ("(", "[", "{", r"\{") or text.startswith(r"\begin"):
            is_aside = text == "(" and token.spaced and previous.kind == "number" and not token.in_math
            if is_aside and not opened and end > start:
                break
            opened.append(end)
        elif text in (")", "]", "}", r"\}") or text.startswith(r"\end"):
            if not opened:
                break
            opened.pop()
        elif end > start and not is_inside and _ends_formula(previous, token):
            break
        end += 1
    end = opened[0] if opened else end
    operands = (index for index in reversed(range(start, end)) if tokens[index].text not in _OPERATORS)
    return next(operands, end - 1) + 1


def _ends_formula(previous: Token, token: Token) -> bool:
    """Whether a token is no part of the formula before it: an emoji, a bare unit or an abbreviation."""
    if token.kind == "sign":
        return len(token.text) == 1 and ord(token.text) >= 0x2600 and token.text not in "⟨⟩"
    is_after_value = previous.kind in ("number", "literal") or previous.text == "%"
    return token.kind == "letters" and token.spaced and is_after_value and len(token.text) > 1 and not token.in_math


def _phrase_length(tokens: list[Token]) -> int:
    """How many of the tokens after a formula name its unit, or change its value."""
    available = next((index for index, token in enumerate(tokens) if token.text in ".("), len(tokens))
    tokens = tokens[: unit_length(tokens[:available])]
    words = unit_words(tokens)
    used = read_measure(words)[2]
    length = next(size for size in range(len(tokens), -1, -1) if unit_words(tokens[:size]) == words[:used] or not size)
    if not used and tokens and tokens[0].text == "-":  # "a 12-inch pizza"
        return 0
    # One noun, or one Chinese measure word.
    if length < len(tokens) and (tokens[length].kind == "word" or is_common_symbol(tokens[length].text)):
        word = tokens[length].text
        is_link = word.lower() in _LINKS or ALTERNATIVE.match(word) or word in "和与且到至的也还不是"
        length += not is_link and (not used or changes_value(word) or word.isascii())
    return length


def _term_value(term: _Term) -> Value:
    direction = term.before[-2:-1] if term.before[-1:] == ["of"] and DIRECTIONS & set(term.before[-2:-1]) else []
    value = read_value(term.formula + term.unit + [Token("word", word) for word in direction])
    sides, signs = split(term.formula, "=")
    # Words inside a sum cut it apart: "3 boxes * 4 pens = 12 pens" gives what follows its last sign.
    if signs and isinstance(value, Text | Relation) and term.formula[0].text in _OPERATORS - {"-"}:
        return read_value(sides[-1] + term.unit)
    return value


def _main_term(terms: list[_Term], is_marked: bool) -> int:
    if is_marked and not any(term.formula[0].text == "=" or term.formula[0].text in "+*/" for term in terms[1:2]):
        opening = [word for word in terms[0].before if word.isalpha()]
        if len(opening) <= (not terms[0].is_denied()) and not _SETS_THE_SCENE.search(_joined(opening).lower()):
            return 0
    # "It is 5, not 7" ends on a number that it denies.
    standing = [index for index, term in enumerate(terms) if not term.is_denied()] or [len(terms) - 1]
    if is_marked:
        sentence = max((index for index in standing if "." in terms[index].before), default=0)
        concluding = [i for i in standing if i >= sentence and _CONCLUDING.search(_joined(terms[i].before[-2:]))]
        standing = concluding or standing
    return standing[-1]


def _is_another_guess(term: _Term) -> bool:
    stands_alone = not any(word.isalpha() for word in (*term.before, *term.after)) and not term.unit
    is_aside = term.formula[0].text in ("(", "=")
    is_doubted = _GUESS_OPENS.search(_joined(term.before[-4:])) or _GUESS_ENDS.match(_joined(term.after[:4]))
    return (stands_alone and not is_aside) or bool(is_doubted)


def _go_together(first: _Term, second: _Term, is_marked: bool) -> bool:
    # Where a lone letter stood between them, their words are two lists.
    between = first.after if first.after is second.before else [*first.after, "x", *second.before]
    gap = _joined(between)
    if ALTERNATIVE.search(_joined(between[-4:])) and len(between) <= 8 and between[-1] != ".":
        # "2 hours, or 120 minutes" and "1/3, or about 0.33" say one thing twice.
        is_converted = first.measure() and second.measure() and first.measure() != second.measure()
        return not (_RESTATES.search(gap) or is_converted)
    if not gap:  # "3 hours 20 minutes"
        return bool(first.measure() and second.measure()) and second.formula[0].text not in _OPERATORS
    names = [split(term.formula, "=") for term in (first, second)]
    if gap in (",", "\n") and not is_marked and (names[0][1] or names[1][1]):  # "For x = 3, y = 12"
        return gap == "," and [token.text for token in names[0][0][0]] == [token.text for token in names[1][0][0]]
    if not is_marked and (gap in ("to", "\n") or first.unit):  # "It falls from 8 to 3"
        return False
    return bool(_LISTING.fullmatch(gap))
