"""Rewriting the ways in which people type mathematics as the LaTeX that the parser reads rightly."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from mindspeed_reward.scorers.answers.boxes import closing_brace

Rule = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

_SIGNS = {"−": "-", "–": "-", "—": " ; ", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "∙": r"\cdot ", "∗": "*"}
_SIGNS |= {"÷": "/", "⁄": "/", "∕": "/", "±": r"\pm ", "∓": r"\mp ", "≈": r"\approx ", "≠": r"\neq ", "∞": r"\infty "}
_SIGNS |= {"≤": r"\le ", "⩽": r"\le ", "≥": r"\ge ", "⩾": r"\ge ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in "}
_SIGNS |= {"∅": r"\emptyset ", "ℝ": r"\mathbb{R}", "ℤ": r"\mathbb{Z}", "∠": r"\angle ", "∶": ":", "º": "°", "˚": "°"}
_SIGNS |= {"√": r"\sqrt ", "∛": r"\sqrt[3] ", "∜": r"\sqrt[4] ", "。": ". ", "、": ", ", "【": "[", "】": "]"}
_SIGNS |= {"π": r"\pi ", "α": r"\alpha ", "β": r"\beta ", "γ": r"\gamma ", "θ": r"\theta ", "λ": r"\lambda "}
_SIGNS |= {"ω": r"\omega ", "φ": r"\phi ", "σ": r"\sigma ", "ρ": r"\rho ", "Δ": r"\Delta ", "«": " ", "»": " "}
_SIGN_TABLE = str.maketrans(_SIGNS)

FUNCTIONS = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|csc|sec|log|ln|lg|exp"
NUMBER = r"(?<![\d.])(?:\d+(?:\.\d+)?|\.\d+)"


def rules(*pairs: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[Rule]:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


def rewrite(text: str, by: list[Rule]) -> str:
    for pattern, replacement in by:
        text = pattern.sub(replacement, text)
    return text


def _narrow(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("−", "-")


def _vulgar_fraction(match: re.Match[str]) -> str:
    return r"\frac{{{}}}{{{}}}".format(*_narrow(match[0]).split("⁄"))


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], re.sub(r"\D", "", match[3])
    value = Fraction(f"{whole}.{fixed}0") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


def _chinese_numeral(match: re.Match[str]) -> str:
    digits = re.sub(r"\A十", "一十", match[0]).translate(str.maketrans("一二两三四五六七八九", "1223456789", "零"))
    return _chinese_number(digits)


def _chinese_number(text: str) -> str:
    """`1亿2000万` and `3万5千`."""
    total = section = Decimal(0)
    for digits, word in re.findall(rf"({NUMBER})?([十百千万亿]?)", text):
        section += Decimal(digits or 0) * {"十": 10, "百": 100, "千": 1000}.get(word, 1)
        if word in ("万", "亿"):
            total, section = total + section * {"万": 10**4, "亿": 10**8}[word], Decimal(0)
    return format(total + section, "f")


# These come before NFKC, which would turn 5² into 52.
_RAISED_AND_LOWERED = rules(
    (r"[⁺⁻]?[⁰¹²³⁴-⁹ⁿ]+", lambda match: f"^{{{_narrow(match[0])}}}"),
    (r"[₀-₉ₙ]+", lambda match: f"_{{{_narrow(match[0])}}}"),
    (r"[¼-¾⅐-⅞]", _vulgar_fraction),
    (r"(?:\d[\u0304\u0305\u0307])+", lambda match: rf"\overline{{{match[0][::2]}}}"),
    (r"，(?!\d{3}(?!\d))", ", "),
)
_TYPESETTING = rules(
    (r"\\\\(?=(?:[dt]?frac|sqrt|pi|text|times|cdot|left|right|infty)\b)", r"\\"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\[, ]) ?(?=\d{3}(?!\d))", ""),
    (r"(?<![\d.,])(\d{1,3})((?: \d{3})+)(?![\d/])", lambda match: match[0].replace(" ", "")),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?|\\(?:display|text)style|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\t", " "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\(le|ge)q(?:slant)?(?![A-Za-z])", r"\\\1 "),
    (r"<=|\\leq", r"\\le "),
    (r">=", r"\\ge "),
    (r"(?<= )!=|\\ne(?![A-Za-z])|\\not ?=", r"\\neq "),
    (r"\+/-", r"\\pm "),
    (r"\\lt\b", "<"),
    (r"\\gt\b", ">"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\operatorname\{([a-z]+)\}", r"\\\1 "),
    (r"\\mathrm\{([eid])\}|\\text\{([ei])\}", r"\1\2"),
    (r"\{\\(?:rm|bf) ", r"\\text{"),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\(?:text)?degree", "°"),
    (r"\{\}", ""),
    (r"\\%", "%"),
    (r"(?<=\d)(\s*)\\Omega", r"\1Ω"),
    (r"(?<=\d)(\s*)(?:\\(?:text|mathrm)\{ ?([mkMG]) ?(?:\} ?\\Omega|\\Omega ?\})|([kM]) ?\\Omega)", r"\1\\text{\2\3Ω}"),
    (r"(?<=[\d}])(\s*)(?:\\mu ?\\(?:text|mathrm)\{|\\(?:text|mathrm)\{ ?\\mu(?![a-z])) ?", r"\1\\text{μ"),
)
_PERIOD = r"\\(?:overline|bar) ?(?:\{\d+\}|\d)|\\dot ?\{?\d\}?(?:\d*\\dot ?\{?\d\}?)?"
_PLAIN_TEXT = rules(
    (rf"(?<!\d)(\d{{0,30}})\.(\d{{0,30}})({_PERIOD})", _repeating),
    (r"(?<!\d)(\d{0,30})\.(\d{0,30}?)(\d{1,6}?)\3{2,30} ?(?:\.\.\.|\\[lc]?dots)", _repeating),
    (r"(\.\d+) ?(?:\.\.\.|\\[lc]?dots)", r"\1"),
    (r"<<[^<>]*>>", ""),  # GSM8K's calculator notes.
    (r"(?<=[\w)])\*\*(?=[\d(]|-\d)|(?<=[\d)]) \*\* (?=[\d(])", "^"),
    (r"\*\*|`|__", ""),
    (r"(?<=[\d)]) ?[xX] ?(?=10\^)|(?<=[\d)%]) [xX] (?=\$?[\d(])", r"\\times "),
    (r"(?<=\d) (?:times|multiplied by) (?=\d)", r"\\times "),
    (r"(?<=\d) (?:over|out of|divided by) (?=\d)", "/"),
    (r"\babs\(([^()]*)\)", r"|\1|"),
    (r"(?<=\d)\.(?=[/*])", ""),
    (r"\A([零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,20})(?=[^\W\d分点半]?\Z)", _chinese_numeral),
    (r"(?<=\d) plus (?=\d)", "+"),
    (r"(?<=\d) to the power (?:of )?(?=-?\d)", "^"),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) cubed\b", "^3"),
    (r"(?<=\d) factorial\b", "{!}"),
    (r"(?<=\d) and a half\b", ".5"),
    (r"(?i)(?:\b(?:negative|minus) |负)(?=\$?\d)", "-"),
    (r"(?:\b(?:the )?square root of |根号)", r"\\sqrt "),
    (rf"百分之({NUMBER})", r"\1%"),
    (r"(?<!\d)(\d+)分之(\d+)", r"\\frac{\2}{\1}"),
    (r"(?<!\d)(\d{1,2})[点时](\d\d)分?", r"\1:\2"),
    (
        rf"{NUMBER}[百千万亿]+(?:{NUMBER}(?:[百千万亿]+|(?<=\d{{3}})))+(?![米克])",
        lambda match: _chinese_number(match[0]),
    ),
    (rf"(?<![\\A-Za-z])({FUNCTIONS})(?=[(\d{{^_]| ?\\(?:pi|theta|alpha)| [\dxyθ(](?![a-z]))", r"\\\1 "),
    (r"(?<![\\A-Za-z])(?:pi|Pi|PI)(?![A-Za-z])", r"\\pi "),
    (r"(?<![\\A-Za-z])(?i:infinity|inf|oo)(?![A-Za-z])", r"\\infty "),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    # 2e-5 is a float as programs write it, while 2e-1 and 3e+2 may well hold Euler's number.
    (r"(?<![\w.])(?![2-9]e[-+][12](?!\d))(\d+(?:\.\d*)?)[eE]\+?(-?)0*(\d{1,3})(?![\w^]|\.\d)", r"\1\\times10^{\2\3}"),
)
_FOR_THE_PARSER = rules(
    (r"\{!\}", "!"),
    (r"\.\.\.|\\[lc]?dots", r"\\text{etc}"),  # The parser would drop it.
    (r"(?<![\d.])\.(?=\d)", "0."),
    (rf"\\sqrt ?(\[\d\])? ?({NUMBER}|\\[a-z]+(?![a-z{{])|[A-Za-z])", r"\\sqrt\1{\2}"),
    (r"\\(frac|binom) ?(\d) ?(\d)", r"\\\1{\2}{\3}"),
    (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
    (rf"\^ ?(-{NUMBER})", r"^{\1}"),
    (r"(?<![\\A-Za-z])([Ee])_(?:\{(\w+)\}|(\w))", r"\\text{\1 sub \2\3}"),  # The parser takes E for an exponent.
    (r"_(\{)?\\(odot|oplus|star|perp|parallel) ?(?(1)\})", r"_{\2}"),
    (r"\\lg(?![a-z])", r"\\log_{10}"),
    (r"\\([Gg])amma", r"\\text{\1amma}"),  # The parser takes both for Euler's constant.
    (r"(?<![\w.^_}])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)"),
    (r"(?<![\w.^_}])(\d+) (\d+/\d+)", r"(\1+\2)"),
    # The parser takes 2(3) for a mixed number too, and makes it five.
    (r"(?<![\d_^.])(\d+|\))(?= ?\((?![^()]*,))|(\))(?= ?(?:\d|\\frac))", r"\1\2\\cdot "),
)
_STYLE = re.compile(r"\\(?:boxed|fbox|underline|mathbf|boldsymbol|bm|(?:text)?color\{\w+\}) ?(?=\{)")
_ROUND_ARGUMENT = re.compile(r"(?:\\sqrt(?:\[\d\])?|\^) ?(?=\()")


def standard(text: str) -> str:
    """One spelling for each sign, and no typesetting. The words stay as they are."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", rewrite(text, _RAISED_AND_LOWERED).translate(_SIGN_TABLE))
    for style in reversed(list(_STYLE.finditer(text))):
        if (end := closing_brace(text, style.end())) is not None:
            text = text[: style.start()] + text[style.end() + 1 : end] + text[end + 1 :]
    return re.sub(" {2,}", " ", rewrite(rewrite(text, _TYPESETTING), _PLAIN_TEXT))


def for_the_parser(formula: str) -> str:
    formula = rewrite(formula, _FOR_THE_PARSER)
    for command in reversed(list(_ROUND_ARGUMENT.finditer(formula))):
        depth = 0
        for index in range(command.end(), len(formula)):
            depth += {"(": 1, ")": -1}.get(formula[index], 0)
            if depth == 0:
                formula = f"{formula[: command.end()]}{{{formula[command.end() + 1 : index]}}}{formula[index + 1 :]}"
                break
    return formula
