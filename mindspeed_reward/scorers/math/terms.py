"""Cutting an answer into its formulas and the words around them. Words are first marked, «like» «this»."""

import re
from dataclasses import dataclass, field

from mindspeed_reward.scorers.answers.boxes import closing_brace
from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE
from mindspeed_reward.scorers.math.notation import NUMBER, rewrite, rules, standard
from mindspeed_reward.scorers.math.units import BARE_UNIT, CHINESE_WORD, read_unit
from mindspeed_reward.tokens.words import HAN

# After a unit that may as well be a variable, as in `4m`.
DOUBTFUL = "¿"

_DELIMITED = re.compile(r"\$\$(.+?)\$\$|\\\((.+?)\\\)|\\\[(.+?)\\\]|(?<!\\)\$((?:\\.|[^$\\])+)\$(?!\d)", re.DOTALL)
_TEXT = re.compile(r"\\(?:text(?:rm|bf|it|normal|sf|tt)?|math(?:rm|it|sf)|mbox) ?(?=\{)")
_LETTERS = r"A-Za-zÀ-ÖØ-öø-ɏμΩЀ-ӿ"
_WORD = re.compile(rf"«[^»]*»|\\(?:begin|end|mathbb)\{{\w+\*?\}}|\\[A-Za-z]+|([{_LETTERS}]+(?:['’][a-z]+)?)")
_ENGLISH = "an and are as at be but by for has if in is it no nor not of on or per so the to was we"
_SHORT_WORDS = frozenset(_ENGLISH.split())
_BESIDE_OPERATOR = re.compile(r"[-+=^_/*<>(){}\d]")
_CHINESE = re.compile(rf"{CHINESE_WORD}|或者?|[和与且到至]|(?:(?!{CHINESE_WORD}|[或和与且到至])[{HAN}])+")
_BARE_UNIT = re.compile(
    rf"((?<![\^_]){NUMBER}|(?<=10\^)\d+|\}}|\\pi|°)( ?)({BARE_UNIT})(?=\s*(?:\Z|[,;.!)«=]|[{_LETTERS}]{{2}}|[{HAN}]))"
)
_BASE_NAMES = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_ENVIRONMENT = re.compile(r"\\begin\{(align(?:ed)?|cases|gather(?:ed)?|equation)(\*?)\}(.*?)\\end\{\1\*?\}", re.DOTALL)


def _base(match: re.Match[str]) -> str:
    base = match[2].strip("«»")
    return f"{re.sub('[«»]', '', match[1])}«base{_BASE_NAMES.index(base) + 2 if base in _BASE_NAMES else base}»"


_BASE = rf"(\d+|«?(?:{'|'.join(_BASE_NAMES)})»?)"
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yuan"}
_SIGNS_AS_WORDS = rules(
    (rf"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{{?\d\}}?)? ?[({{]?)({NUMBER}) ?°", r"\1{(\\frac{\2\\pi}{180})}"),
    (r"(?i)(?<=\d) ?«?([ap])»?\.? ?«?m»?(?![a-z])\.?", lambda match: f"«{match[1].lower()}m»"),
    (rf"(?<![\w.^\\}}])\(?(\d[\dA-F.«»]*|[A-F]+\d[\dA-F]*)\)?_\{{?\(?(?:«base» ?)?{_BASE}\)?\}}?", _base),
    (rf"(?<![\w.])(\d+) ?\(?(?:«in» )?«base»[ -]?{_BASE}\)?", _base),
    (r"\\?([$€£¥]) ?(-?[\d,.]*\d)", lambda match: f"{match[2]}«{_CURRENCIES[match[1]]}»"),
    (r"\\?\$", ""),
    (r"° ?([CF])\b", r"°«\1»"),
    (r"[°%‰]", r"«\g<0>»"),
    (r"(?<=\d)(?:\^\{?)?«?(?:st|nd|rd|th)\b»?(?:(?<=»)\})?", "«th»"),
    (r"(?<=[_^])(«[^»]*»)", r"{\1}"),
    (r"(?<=») ?\\cdot ?(?=«)|(?<=»)-(?=«)|(?<=\d)-(?=«)", " "),
    (r"(?<=»)\^\{(-?\d)\}|(?<=»)\^(-?\d)", r"«^\1\2»"),
    (r"(?<=») ?/ ?(?=«)", "«/»"),
)
_REMARK = re.compile(r"(?:(?<=[\s»])|(?<=\d)(?=\(«))\(([^()]*«[^()]*)\)")
_TOKEN = re.compile(
    r"«[^»]*»|\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+|\\.|(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|\.\.\.|\d*\.\d+|\d+|.",
    re.DOTALL,
)
_HAS_VALUE = re.compile(r"[A-Za-z\d]")


@dataclass
class Term:
    formula: str
    # The words and punctuation up to the formula before and the formula after.
    before: list[str]
    after: list[str] = field(default_factory=list)


def split_terms(text: str, prose: bool, bare_units: bool = True) -> list[Term]:
    """`bare_units` is whether the `m` of `5 m` is taken for a unit, or for a variable."""
    marked = rewrite(_mark(standard(text), prose, bare_units), _SIGNS_AS_WORDS)
    terms = _cut(_REMARK.sub(_remark, marked), prose)
    return _join_sums(terms)


def _mark(text: str, prose: bool, bare_units: bool) -> str:
    pieces, position = [], 0
    while delimited := _DELIMITED.search(text, position):
        formula = next(part for part in delimited.groups() if part)
        if delimited[4] and re.match(r"\d[^\\]*? [A-Za-z]{2,} ", formula):  # "$5 for one and $x$ for two"
            pieces.append(_mark_words(text[position : delimited.start() + 2], prose, bare_units))
            position = delimited.start() + 2
            continue
        pieces.append(_mark_words(text[position : delimited.start()], prose, bare_units))
        pieces.append(_mark_words(formula.strip(), False, bare_units))
        position = delimited.end()
    return "".join(pieces) + _mark_words(text[position:], prose, bare_units)


def _mark_words(text: str, prose: bool, bare_units: bool) -> str:
    text = _ENVIRONMENT.sub(_lines_as_list, text)
    if prose:
        text = re.sub(
            r"(?m)^[ \t]*(?:[-*•] |#+ )|(?<=\S): |!(?= [A-Z]|\s*$)|[?\"“”]|[^\w\s\x00-\x7f°‰€£¥]", " ; ", text
        )
    else:
        text = " ".join(text.split("\n"))
    for command in reversed(list(_TEXT.finditer(text))):
        if (end := closing_brace(text, command.end())) is not None:
            content = _WORD.sub(lambda word: f"«{word[1]}»" if word[1] else word[0], text[command.end() + 1 : end])
            text = text[: command.start()] + content + text[end + 1 :]
    if bare_units:
        text = _BARE_UNIT.sub(_unit_as_words, text)
    text = _WORD.sub(lambda word: f"«{word[1]}»" if word[1] and _is_word(word, prose) else word[0], text)
    return text if text.isascii() else _CHINESE.sub(r"«\g<0>»", text)


def _lines_as_list(environment: re.Match[str]) -> str:
    if environment[1] == "cases" and "&" in environment[3]:  # A function in pieces.
        return environment[0]
    return re.sub(r"\\\\\s*(=?)", lambda line: line[1] or ", ", environment[3].replace("&", "")).strip(", \n")


def _is_word(word: re.Match[str], prose: bool) -> bool:
    """Whether a run of letters is a word, and not a product of variables."""
    letters, text = word[1], word.string
    before, after = text[max(0, word.start() - 2) : word.start()], text[word.end() : word.end() + 3]
    if not letters.isascii() or (prose and ("'" in letters or "’" in letters)):
        return True
    if len(letters) == 1:
        return prose and letters in "aAI" and bool(re.match(r" (?!is|or)(?:[A-Za-z]{2}|\d)", after))
    if letters in ("or", "and", "not"):
        return True
    if not prose:
        is_spaced = not before or before.endswith((" ", "»")) or after.startswith(" ")
        is_english = len(letters) > 3 and letters[1:].islower() and re.search("[aeiou]", letters[1:])
        return bool(is_english and (is_spaced or len(letters) > 4)) or (
            letters in _SHORT_WORDS and before[-1:] == after[:1] == " "
        )
    in_formula = _BESIDE_OPERATOR.match(before[-1:]) or re.match(r"[-+*/] ", before) or re.match(r" ?[-+^_/*]", after)
    return len(letters) > 3 or letters.lower() in _SHORT_WORDS or not in_formula or before.endswith("(")


def _unit_as_words(match: re.Match[str]) -> str:
    number, space, unit = match.groups()
    if unit in ("in", "am", "pm"):
        return match[0] if unit != "in" else f"{number} «in»"
    is_variables = re.fullmatch(r"(?:[A-Za-z]|m[gs])(?:\^\{?\d\}?)?|[A-Za-z]/[A-Za-z](?<!m/s)", unit)
    is_power_of_ten = re.search(r"10\^\{-?\d+\Z", match.string[max(0, match.start() - 9) : match.start()])
    is_doubtful = is_variables and not (space and (number[0].isdigit() or number == "°" or is_power_of_ten))
    words = re.sub(r"\\cdot|([A-Za-zμΩ]+)", lambda word: f"«{word[1]}»" if word[1] else " ", unit)
    return f"{number} {words}{f'«{DOUBTFUL}»' if is_doubtful else ''}"


def _remark(remark: re.Match[str]) -> str:
    """Words in brackets are an aside, unless they are a unit or another guess."""
    if not re.sub(r"\{[^{}]*\}", "", remark[1]).count("«") or re.fullmatch(r"[^«]*(?:«[°%]»[^«]*)+", remark[1]):
        return remark[0]
    words = re.findall("«([^»]*)»", remark[1])
    return f" {remark[1]} " if ALTERNATIVE.search(" ".join(words)) or not read_unit(words)[2] else " "


def _cut(marked: str, prose: bool) -> list[Term]:
    terms: list[Term] = []
    gap: list[str] = []
    formula: list[str] = []
    braces = brackets = 0

    def end_formula() -> None:
        nonlocal gap, brackets
        text = _balanced("".join(formula), prose)
        if _HAS_VALUE.search(text):
            terms.append(Term(text, gap))
            gap = terms[-1].after
        formula.clear()
        brackets = 0

    for token in _TOKEN.findall(marked):
        if token[0] == "«":
            if braces or (brackets and not prose):
                formula.append({"°": "", "%": r"\%"}.get(token[1:-1], rf"\text{{{token[1:-1]}}}"))
            else:
                end_formula()
                gap.append(token[1:-1])
        elif not braces and (token in ".\n" or (token in ",;" and not brackets)):
            end_formula()
            gap.append(token)
        else:
            if token[0].isdigit() and not braces + brackets and _ends_in_number(formula, token, marked):
                end_formula()
                gap.append(",")
            braces += (token in ("{", r"\{") or token.startswith(r"\begin")) - (
                braces > 0 and (token in ("}", r"\}") or token.startswith(r"\end"))
            )
            brackets += (token in "([") - (brackets > 0 and token in ")]")
            formula.append(token.replace(",", "") if token[0].isdigit() and not brackets else token)
    end_formula()
    return terms


def _ends_in_number(formula: list[str], token: str, marked: str) -> bool:
    """Whether only a space parts `token` from a number, as in `1 2 3`, but not in `2 3/4` or `\\log_2 8`."""
    if len(formula) < 2 or formula[-1] != " " or not formula[-2][-1].isdigit():
        return False
    is_argument = "".join(formula[-4:-2]).strip().endswith(("_", "^", r"\frac", r"\binom"))
    return not is_argument and f"{formula[-2]} {token}/" not in marked


def _balanced(formula: str, prose: bool) -> str:
    formula = formula.strip(" :")
    if not prose:
        return formula
    formula = re.sub(
        r"(?<=[\d}]) \((?:[-+*/\d. ]|\\times)+\)\Z",
        "",
        formula.rstrip("-* ").lstrip("* ") if formula[:1] != "*" else formula,
    )
    excess = sum(map(formula.count, "([")) - sum(map(formula.count, ")]"))
    return formula.strip("( ") if excess > 0 else formula.strip(") ") if excess < 0 else formula


def _join_sums(terms: list[Term]) -> list[Term]:
    """`3 boxes * 4 pens = 12 pens` and `90° - x` are one formula each."""
    joined = terms[:1]
    for term in terms[1:]:
        last, between = joined[-1], term.before
        _, multiplier, nouns = read_unit(between)
        goes_on = re.match(r"[+*/]|- |\\(?:times|cdot|div|pm)", term.formula) or (
            (between == ["°"] and re.match(r"[-<>]|\\[lg]e", term.formula))
            or (re.match(r"=|\\approx", term.formula) and not re.fullmatch(NUMBER, last.formula))
        )
        is_nouns = len(nouns) <= 2 and all(noun.isalpha() and noun not in _SHORT_WORDS for noun in nouns)
        if goes_on and is_nouns and not ALTERNATIVE.search(" ".join(between)):
            factor = r"\%" if "%" in between else rf"\cdot {multiplier}" if multiplier > 1 else ""
            joined[-1] = Term(f"{last.formula}{factor} {term.formula}", last.before, term.after)
        else:
            joined.append(term)
    return joined
