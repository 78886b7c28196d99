"""What an answer claims: one or more values, each with its unit."""

import re
from dataclasses import dataclass
from decimal import Decimal

from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, DENIES_LAST, DENIES_NEXT, DOUBT, NOT, OR
from mindspeed_reward.scorers.math.answers import Answer
from mindspeed_reward.scorers.math.notation import NUMBER
from mindspeed_reward.scorers.math.spelling import without_label
from mindspeed_reward.scorers.math.terms import DOUBTFUL, Term, split_terms
from mindspeed_reward.scorers.math.units import Unit, read_unit

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
SMALL_NUMBERS = f"{_NUMBER_WORDS} seventeen eighteen nineteen twenty".split()
_BOUND_BEFORE = re.compile(
    r"(?:\b(?:(?:more|less|fewer|greater|larger|smaller|bigger) than(?: or equal to)?"
    r"|above|below|over|under|twice|(?:half|root|square|cube) of)|大于|小于|超过|不到)\Z",
    re.IGNORECASE,
)
_CHANGED_AFTER = re.compile(
    rf"or (?:{DOUBT} )?(?:more|less|fewer|greater|higher|lower|above|below|not|something|{'|'.join(SMALL_NUMBERS)})\b"
    r"|(?:halves|thirds?|fourths?|fifths?|sixths?|eighths?|tenths?|hundredths?|thousandths?|squared|cubed|factorial)\b"
    r"|and a half|以上|以下|多\Z|半|的(?:平方|立方|倒数|一半|相反数)",
    re.IGNORECASE,
)
_LISTING = re.compile(r"(?:\w+ ){0,2}?(?:(?:, )?(?:and|和|与|且)|,)|to|[到至]|\n")
_CONCLUDING = re.compile(r"(?:\b(?:is|are|was|were|be|equals?|has|have|gets?|makes?|needs?|total of)|[是为有得])\Z")
_GUESS_OPENS = re.compile(rf"(?:{DOUBT}|\b(?:otherwise|else|unless))(?: ,| it| is| it's)*\Z", re.IGNORECASE)
_GUESS_ENDS = re.compile(rf"(?:is also|also|{DOUBT}) (?:possible|right|correct|works|valid)|otherwise", re.IGNORECASE)
_DOMAIN = re.compile(r"\(? ?[kn] ?\\in ?(?:\\mathbb ?\{?Z\}?|Z) ?\)?\Z")


@dataclass(frozen=True)
class Value:
    formula: str
    unit: Unit
    # The unit may be a variable, so it cannot go unsaid by the other answer.
    doubtful: bool = False


@dataclass(frozen=True)
class Reading:
    values: tuple[Value, ...]
    # Joined by "and", which for inequalities is not the same as "or".
    all_hold: bool = False
    # Joined by "or", so they are no point's coordinates.
    are_alternatives: bool = False


def readings(answer: Answer) -> list[Reading]:
    """The ways to read an answer: two where a unit may be a variable, and none for a denial or a bound."""
    found: list[Reading] = []
    for bare_units in (True, False):
        terms = split_terms(without_label(answer.text), answer.source != "box", bare_units)
        if answer.source != "box":
            terms = _answering(terms, answer.source == "marker")
        terms = [term for term in terms if not _DOMAIN.match(term.formula)] or terms
        if not terms or any(map(_is_qualified, terms)):
            return found
        opening, ending = " ".join(terms[0].before), " ".join(terms[-1].after)
        if re.match(rf"(?i){OR}|alternatively", opening) and answer.source == "marker":
            return found
        if answer.source == "box" and (re.search(f"(?i){NOT}", opening) or ALTERNATIVE.search(ending)):
            return found
        joins = {word for term in terms[1:] for word in term.before}
        found.append(Reading(tuple(map(_value, terms)), bool(joins & {"and", "且"}), bool(joins & {"or", "或"})))
        if not any(value.unit for value in found[0].values) or not re.search(r"[\d}i] ?[A-Za-z]{1,2}\b", answer.text):
            break
    # A short word after a number in a sentence is no variable.
    return found[:1] + [other for other in found[1:] if _formulas(other) != _formulas(found[0])]


def _formulas(reading: Reading) -> list[str]:
    return [value.formula for value in reading.values]


def _value(term: Term) -> Value:
    unit, multiplier, rest = read_unit(term.after)
    formula = re.sub(r"\A(?:=|\\approx|\\sim) ?", "", _DOMAIN.sub("", term.formula) or term.formula).strip()
    if rest and re.fullmatch("[bcefi-knp-rvwxz]", rest[0]) and not unit:  # A variable that was set as text.
        formula += rest[0]
    if multiplier > 1:
        start = max(formula.rfind("=") + 1, 0)
        name, number = formula[:start], formula[start:].strip()
        is_plain = re.fullmatch(rf"-?{NUMBER}", number)
        formula = name + (format(Decimal(number) * multiplier, "f") if is_plain else rf"({number})\cdot {multiplier}")
    return Value(formula, unit, rest[:1] == [DOUBTFUL])


def _is_qualified(term: Term) -> bool:
    """Whether the words around a formula make it something else: "not 7", "more than 7", "7 or more", "7 tenths"."""
    after = " ".join(read_unit(term.after)[2][:6])
    return _is_denied(term) or bool(_BOUND_BEFORE.search(" ".join(term.before[-5:])) or _CHANGED_AFTER.match(after))


def _is_denied(term: Term) -> bool:
    after = " ".join(read_unit(term.after)[2][:6])
    return bool(DENIES_NEXT.search(" ".join(term.before[-6:])) or DENIES_LAST.match(after))


def _answering(terms: list[Term], marked: bool) -> list[Term]:
    """The formula that a sentence gives as its answer, with those that it lists or offers beside it."""
    # A lone letter names what was asked for, as in "12 is the value of x".
    terms = [term for term in terms if not re.fullmatch(r"[A-Za-z]", term.formula)] or terms
    if not terms:
        return []
    first = last = _main_term(terms, marked)
    while last + 1 < len(terms) and _go_together(terms[last], terms[last + 1], marked):
        last += 1
    while first > 0 and _go_together(terms[first - 1], terms[first], marked):
        first -= 1
    others = terms[last + 1 :] if marked else []
    return terms[first : last + 1] + list(filter(_is_another_guess, others))


def _is_another_guess(term: Term) -> bool:
    before, after = " ".join(term.before[-4:]), " ".join(term.after[:4])
    stands_alone = not any(word.isalpha() for word in (*term.before, *term.after))
    return stands_alone or bool(_GUESS_OPENS.search(before) or _GUESS_ENDS.match(after))


def _main_term(terms: list[Term], marked: bool) -> int:
    if marked and len([word for word in terms[0].before if word.isalpha()]) <= (not _is_denied(terms[0])):
        opening = " ".join(terms[0].before).lower()
        if not re.search(r"\b(?:with|for|in|after|if|since|when|at|step|first|of|from)\b|[^\x00-\x7f]{2}", opening):
            return 0
    # "It is 5, not 7" ends on a number that it denies.
    standing = [index for index, term in enumerate(terms) if not _is_denied(term)] or [len(terms) - 1]
    if marked:
        sentence = max((index for index in standing if "." in terms[index].before), default=0)
        concluding = [i for i in standing if i >= sentence and _CONCLUDING.search(" ".join(terms[i].before[-2:]))]
        standing = concluding or standing
    return standing[-1]


def _go_together(first: Term, second: Term, marked: bool) -> bool:
    unit, _, between = read_unit(first.after)
    if first.after is not second.before:  # A letter stood between them.
        between = [*between, "x", *second.before]
    gap = " ".join(word for word in between if word != DOUBTFUL)
    other_unit = read_unit(second.after)[0]
    if ALTERNATIVE.search(" ".join(between[-4:])) and len(between) <= 8 and "." not in between[-1:]:
        # "2 hours, or 120 minutes" and "1/3, or about 0.33" say one thing twice.
        restates = re.search(r"\b(?:about|approximately|roughly|equivalently)\b|约", gap)
        return not (restates or (unit != other_unit and other_unit and (unit or "%" in second.after[:1])))
    if not gap:  # "3 hours 20 minutes"
        return bool(unit and other_unit) and not second.formula.startswith("=")
    if gap in (",", "\n") and not marked and "=" in first.formula + second.formula:  # "For x = 3, y = 12"
        return gap == "," and first.formula.partition("=")[0] == second.formula.partition("=")[0]
    if not marked and (gap in ("to", "\n") or " " in gap.removeprefix(", ")):  # "It falls from 8 to 3"
        return False
    return bool(_LISTING.fullmatch(gap))
