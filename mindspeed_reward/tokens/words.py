"""Cutting text into words, in languages without spaces too."""

import re
import unicodedata
from typing import Literal

HAN = "\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
KANA = "\u3041-\u3096\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff\u31f0-\u31ff\uff66-\uff9f"
THAI = "\u0e01-\u0e4e"
# With Lao, Tibetan, Myanmar and Khmer.
UNSPACED = f"{HAN}{KANA}{THAI}\u0e80-\u0fff\u1000-\u109f\u1780-\u17ff"

_WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
# Normalising takes time quadratic in a run of combining marks. A cut before a space changes nothing.
_PIECE = re.compile(r".{1,256}(?=\s|\Z)|.{256}", re.DOTALL)


def split_words(text: str) -> list[str]:
    """Words lie between spaces. In a script that has no spaces, each character is one."""
    return text.split() if text.isascii() else _WORD.findall(text)


def normalized(form: Literal["NFC", "NFD", "NFKC", "NFKD"], text: str) -> str:
    """As `unicodedata.normalize`, in linear time."""
    return text if text.isascii() else "".join(unicodedata.normalize(form, piece) for piece in _PIECE.findall(text))
