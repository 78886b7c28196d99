"""The words that may follow a number: units, which two answers must agree on, and words that change its value."""

import re
from collections import Counter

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
dollar USD : 美元
cent :
euro EUR : 欧元
yuan RMB : 元 块钱
jiao : 角
° deg : degree 度
°C : celsius centigrade 摄氏度
°F : fahrenheit
K : kelvin
rad : radian 弧度
% : percent pct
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
am : 上午
pm : 下午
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
    if prefix + symbols[0] not in ("pm", "kB")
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
        (word for word in (*_NAMES, *_POWERS_BEFORE, *MULTIPLIERS, "每") if re.match(f"[{HAN}]", word)),
        key=len,
        reverse=True,
    )
)

_ATOM = "|".join(sorted((s for s in (*_BARE_SYMBOLS, *_COMPOUNDS) if s.isalpha()), key=len, reverse=True))
_POWER = r"(?:\^\{?-?\d\}?)?"
# Symbols as they are typed with no `\text`: `km/h`, `m/s^2`.
BARE_UNIT = rf"(?:{_ATOM}){_POWER}(?: ?(?:/|\\cdot) ?(?:{_ATOM}){_POWER}){{0,3}}(?![A-Za-z'’])"

Unit = frozenset[tuple[str, int]]


def named(symbol: str) -> Unit:
    return frozenset({(symbol, 1)})


def read_unit(words: list[str]) -> tuple[Unit, int, list[str]]:
    """The unit and the multiplier that `words` open with, and the words that are left. A noun is no unit."""
    powers: Counter[str] = Counter()
    multiplier, sign, power, last, used = 1, 1, 1, "", 0
    words = [part for word in words for part in _COMPOUNDS.get(word, [word])]
    for index, word in enumerate(words):
        lower = word.lower()
        singular = lower.removesuffix("s") if len(lower) > 3 else lower
        symbol = _SYMBOLS.get(word) or _NAMES.get(lower) or _NAMES.get(singular)
        if word == "in" and words[index + 1 :] and words[index + 1].isalpha():
            break  # "5 in total"
        is_amount = last.endswith(("mol", "g", "M")) and powers[last] > 0 and sign > 0
        if is_amount and word in _ELEMENTS and not "".join(words[index + 1 : index + 2]).startswith("^"):
            break  # "2 mol N"
        if singular in MULTIPLIERS:
            multiplier *= MULTIPLIERS[singular]
        elif last == "°" and (scale := {"C": "°C", "F": "°F"}.get(word, symbol)) in ("°C", "°F", "K"):
            del powers["°"]
            powers[last := str(scale)] += 1
        elif re.fullmatch(r"base\d+", word) or symbol:
            powers[last := symbol or word] += sign * power
            power = 1
        elif last and (exponent := _POWERS_AFTER.get(lower) or re.sub(r"\A\^(-?\d)\Z|.+", r"\1", word)):
            powers[last] *= int(exponent)
        elif lower in _POWERS_BEFORE:
            power = _POWERS_BEFORE[lower]
            continue
        elif last and lower in ("/", "per", "每"):
            sign = -1
            continue
        else:
            break
        used = index + 1
    return frozenset(powers.items()), multiplier, words[used:]


def agree(first: Unit, second: Unit) -> bool:
    """Units are never converted, as a question may be asking for just that. "Per day" may go unsaid after a price."""
    if not first or not second or _without_rings(first) == _without_rings(second):
        return True
    shorter, longer = sorted((first, second), key=len)
    is_price = any(symbol in ("dollar", "cent", "euro", "yuan") for symbol, _ in shorter)
    return is_price and shorter < longer


def _without_rings(unit: Unit) -> Unit:
    """People write `20 C` for 20 °C."""
    return frozenset((symbol.removeprefix("°"), power) for symbol, power in unit)
