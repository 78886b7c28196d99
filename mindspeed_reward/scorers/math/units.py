"""The words that follow a number: its unit, what it counts, and multipliers such as "million".

Units are never converted, as a question may ask for just that. So only their names are needed.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from mindspeed_reward.tokens.words import HAN

# A line a unit: its symbols, whose case matters, and after a colon its names, to which an "s" may be added.
_TABLE = """
m : meter metre 米
km : kilometer kilometre 千米 公里
dm : decimeter decimetre 分米
cm : centimeter centimetre 厘米
mm : millimeter millimetre 毫米
μm um : micrometer micrometre micron 微米
nm : nanometer nanometre 纳米
in : inch inche 英寸
ft : foot feet 英尺
yd : yard
mi : mile 英里
g : gram 克
kg : kilogram kilo 千克 公斤
mg : milligram 毫克
ton : tonne 吨
lb lbs : pound 磅
oz : ounce
s sec secs : second 秒 秒钟
ms : millisecond 毫秒
min mins : minute 分钟
h hr hrs : hour 小时
day : 天
week : 周 星期
month : 个月
yr yrs : year 年
L : liter litre 升
mL ml : milliliter millilitre 毫升
gal : gallon
cup :
acre :
ha : hectare 公顷
dollar USD $ : 美元
cent :
euro EUR € : 欧元
GBP £ :
rupee INR ₹ :
yuan RMB ¥ : 元 块钱
jiao : 角
° deg : degree 度
°C : celsius centigrade 摄氏度
°F : fahrenheit
K : kelvin
rad : radian 弧度
% pct : percent
‰ :
N : newton 牛
J : joule 焦
W : watt 瓦
V : volt 伏
A : ampere amp 安
Ω : ohm 欧
Pa : pascal 帕
Hz : hertz 赫兹
mol : mole 摩尔
cal : calorie
"""
_OTHER_SYMBOLS = "kN kJ MJ mJ kW MW mW mV kV mA kΩ kPa MPa GPa atm kHz MHz GHz eV keV MeV GeV kcal mmol ns μs dB"
_OTHER_SYMBOLS += " KB MB GB TB rpm"
# These symbols count only where they are set as words, as the `kT` of a formula is a product.
_RARER_TABLE = """
C : coulomb 库仑
F : farad 法拉
T : tesla 特斯拉
H : henry henrie 亨利
M : molar
Wb : weber
Bq : becquerel
eV : electronvolt
atm : atmosphere
dB : decibel
B : byte 字节
qt : quart
pt : pint
tsp : teaspoon
tbsp : tablespoon
BTU Btu : btu
hp : horsepower
mmHg Torr : torr
Å : angstrom
AU :
ly : lightyear 光年
pc : parsec
psi :
lbf :
jin : 斤
mu : 亩
KB kB : kilobyte
bar : bar
century : centurie
millennium : millennia
"""
_SPELLED_OUT = "furlong fathom knot bushel decade fortnight dime nickel erg dyne gauss bit revolution"
_UP_TO_KILO = {"p": "pico", "n": "nano", "μ": "micro", "m": "milli", "k": "kilo"}
_UP_TO_TERA = _UP_TO_KILO | {"M": "mega", "G": "giga", "T": "tera"}
# No `Mg`, which is magnesium, and no `ML`, which is a millilitre in capitals.
_PREFIXES = dict.fromkeys([*"mgsLACFTHM", "mol", "cal", "Wb", "bar"], _UP_TO_KILO)
_PREFIXES |= dict.fromkeys([*"NJWVΩB", "Pa", "Hz", "eV", "Bq"], _UP_TO_TERA)


def _rows(table: str) -> list[list[list[str]]]:
    return [[half.split() for half in line.split(":")] for line in table.strip().split("\n")]


_COMMON = _rows(_TABLE)
_BARE_SYMBOLS = [*(symbol for symbols, _ in _COMMON for symbol in symbols), *_OTHER_SYMBOLS.split()]
_LISTED = _COMMON + _rows(_RARER_TABLE) + [[[name], []] for name in _SPELLED_OUT.split()]
_PREFIXED = [
    [[prefix + symbols[0]], [spoken + name for name in names if name.isascii()]]
    for symbols, names in _LISTED
    for prefix, spoken in _PREFIXES.get(symbols[0], {}).items()
    if prefix + symbols[0] != "kB"
]
_ROWS = _PREFIXED + _LISTED  # a listed spelling wins
_SYMBOLS = {s: s for s in _OTHER_SYMBOLS.split()} | {symbol: symbols[0] for symbols, _ in _ROWS for symbol in symbols}
_NAMES = {name: symbols[0] for symbols, names in _ROWS for name in (*names, *(s for s in symbols if len(s) > 1))}
_COMPOUNDS = {"mph": ["mi", "/", "h"], "kph": ["km", "/", "h"], "kmph": ["km", "/", "h"], "cc": ["cm", "^3"]}
_COMPOUNDS |= {"Nm": ["N", "m"], "Wh": ["W", "h"], "kWh": ["kW", "h"]}
_ELEMENTS = frozenset([*"BCFHKNVW", "Mg"])
_POWERS_BEFORE = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "cu": 3, "立方": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3}

MULTIPLIERS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
MULTIPLIERS |= {
    "billion": 10**9,
    "bn": 10**9,
    "trillion": 10**12,
    "十": 10,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}
CHINESE_WORD = "|".join(
    sorted(
        (
            word
            for word in (*_NAMES, *_POWERS_BEFORE, *MULTIPLIERS, "以上", "以下", "倒数", "相反数")
            if re.match(f"[{HAN}]", word)
        ),
        key=len,
        reverse=True,
    )
)

# To tell "2 hours, or 120 minutes" from two guesses.
_SIZES = {
    "time": {"s": 1, "min": 60, "h": 3600, "day": 86_400, "week": 604_800},
    "calendar": {"month": 1, "yr": 12},
    "metric length": {"mm": 1, "cm": 10, "m": 1000, "km": 10**6},
    "imperial length": {"in": 1, "ft": 12, "yd": 36, "mi": 63_360},
    "metric mass": {"mg": 1, "g": 1000, "kg": 10**6},
    "imperial mass": {"oz": 1, "lb": 16},
    "volume": {"mL": 1, "L": 1000},
    "money": {"cent": 1, "dollar": 100},
}
CURRENCY_SIGNS = frozenset("$€£¥₹")
_CURRENCIES = {"cent", *(_SYMBOLS[sign] for sign in CURRENCY_SIGNS)}
_UNIT_SIGNS = frozenset([*"%‰°", *CURRENCY_SIGNS])

_SMALL_NUMBERS_TEXT = """
zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
eighteen nineteen twenty
"""
SMALL_NUMBERS = _SMALL_NUMBERS_TEXT.split()
# Any noun may say what a number counts. These words are closed classes, and make the number mean something else.
_CHANGES_VALUE = re.compile(
    rf"(?:{'|'.join(SMALL_NUMBERS)}|(?:thir|for|fif|six|seven|eigh|nine)ty|\w+illions?|half|halves|thirds"
    r"|\w*(?:four|fif|six|seven|eigh|nin|ten|elf|teen|tie|dred|sand|illion)ths|(?:ten|hundred|thousand|\w+illion)th"
    r"|squared|cubed|factorial|doubled|tripled|halved|plus|minus|divided|multiplied|root|negative|repeating|recurring"
    r"|or|nor|not|no|never|maybe|perhaps|possibly|unless|otherwise|than|least|most|below|wrong|incorrect|false|bce?"
    r"|[或不非没错半多余几负零一二三四五六七八九两]|或者|以上|以下|平方|立方|倒数|相反数)"
)
# These say which way a number points, also from before it: "a decrease of 10%".
DIRECTIONS = frozenset(["increase", "decrease", "profit", "gain", "loss", "rise", "fall", "surplus", "deficit"])
# These neither change a number nor say what it counts.
_FILLERS_TEXT = "a an the of in total all altogether each every per unit units square old long exactly 的"
_FILLERS = frozenset(_FILLERS_TEXT.split())


@dataclass(frozen=True)
class Unit:
    # Symbols with their powers.
    measure: frozenset[tuple[str, int]] = frozenset()
    # The other words, such as "apple" or "increase".
    labels: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.measure or self.labels)

    def __str__(self) -> str:
        symbols = [symbol if power == 1 else f"{symbol}^{power}" for symbol, power in sorted(self.measure)]
        return " ".join([*symbols, *sorted(self.labels)])

    def is_just(self, symbol: str) -> bool:
        return self.measure == {(symbol, 1)}

    def size(self) -> tuple[str, int] | None:
        """What an everyday unit measures, and how many of the smallest such unit it is."""
        sizes = (
            (kind, size) for kind, units in _SIZES.items() for symbol, size in units.items() if self.is_just(symbol)
        )
        return next(sizes, None)

    def agrees_with(self, other: "Unit") -> bool:
        """Either side may leave out its unit or some of its labels. "Per day" may go unsaid after a price."""
        if not self or not other:
            return True
        if not (self.labels <= other.labels or other.labels <= self.labels):
            return False
        # People write `20 C` for 20 °C.
        shorter, longer = sorted(
            ({(symbol.removeprefix("°"), power) for symbol, power in unit.measure} for unit in (self, other)), key=len
        )
        if not shorter:
            return not longer or bool(self.labels & other.labels)
        return shorter == longer or (shorter < longer and any(symbol in _CURRENCIES for symbol, _ in shorter))


NO_UNIT = Unit()


def _symbol(word: str) -> str | None:
    lower = word.lower()
    return _SYMBOLS.get(word) or _NAMES.get(lower) or (_NAMES.get(lower.removesuffix("s")) if len(lower) > 3 else None)


def is_unit_name(word: str) -> bool:
    return word in _COMPOUNDS or _symbol(word) is not None


def is_common_symbol(word: str) -> bool:
    """Whether letters may be a unit even where they are not set as text: `km`, but not the `kT` of a formula."""
    return word in _BARE_SYMBOLS or word in _COMPOUNDS or word in _UNIT_SIGNS or word in ("sq", "bn")


def changes_value(word: str) -> bool:
    return _CHANGES_VALUE.fullmatch(word.lower()) is not None


def read_measure(words: list[str]) -> tuple[Unit, int, int]:
    """The unit and the multiplier that `words` open with, and how many of the words they take.

    A power is a word of its own, such as "^2".
    """
    powers: Counter[str] = Counter()
    multiplier, sign, power, last, used = 1, 1, 1, "", 0
    parts = [(index, part) for index, word in enumerate(words) for part in _COMPOUNDS.get(word, [word])]
    for index, word in parts:
        lower, symbol, following = word.lower(), _symbol(word), "".join(words[index + 1 : index + 2])
        if word == "in" and following.isalpha():
            break  # "5 in total"
        is_amount = last.endswith(("mol", "g", "M")) and powers[last] > 0 and sign > 0
        if is_amount and word in _ELEMENTS and not following.startswith("^"):
            break  # "2 mol N"
        if lower.removesuffix("s") in MULTIPLIERS and sign > 0:
            multiplier *= MULTIPLIERS[lower.removesuffix("s")]
        elif last == "°" and (scale := {"C": "°C", "F": "°F"}.get(word, symbol)) in ("°C", "°F", "K"):
            del powers["°"]
            powers[last := str(scale)] += 1
        elif symbol and symbol == last and symbol in _CURRENCIES:  # "$5 dollars"
            pass
        elif symbol:
            powers[last := symbol] += sign * power
            power = 1
        elif last and (lower in _POWERS_AFTER or word[0] == "^"):
            powers[last] *= _POWERS_AFTER.get(lower) or int(word[1:])
        elif lower in _POWERS_BEFORE:
            power = _POWERS_BEFORE[lower]
            continue
        elif last and lower in ("/", "per", "每"):
            sign = -1
            continue
        elif last and word in ("*", "-", ".", "(", ")"):
            continue
        else:
            break
        used = index + 1
    return Unit(frozenset(powers.items())), multiplier, used


def read_unit(words: list[str]) -> tuple[Unit, int] | None:
    """The unit and the multiplier that all of `words` make. None if one of them would change the number."""
    unit, multiplier, used = read_measure(words)
    labels = set()
    for word, following in pairwise([*words[used:], ""]):
        is_compound = word in SMALL_NUMBERS and following == "-"  # "4 four-leaf clovers"
        if (changes_value(word) and not is_compound) or word.lower() in MULTIPLIERS:
            return None
        if word[0].isalpha() and word.lower() not in _FILLERS:
            labels.add(_symbol(word) or _singular(word))
    return Unit(unit.measure, frozenset(labels)), multiplier


def _singular(noun: str) -> str:
    """The same stem for a noun and its plural. A symbol keeps its case."""
    return re.sub("(?:ies|y|es|e|s)$", "", noun.lower()) if len(noun) > 2 else noun
