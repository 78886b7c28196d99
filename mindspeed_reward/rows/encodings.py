"""Which encoding an input's bytes are in."""

import json
import re
from typing import IO

from mindspeed_reward.rows.source import BLOCK_BYTES

# Enough ASCII to say that the rest is UTF-8, without reading all of a large file twice.
_MAX_BLOCKS_SNIFFED = 64
_KANA, _HAN = "\u3041-\u30ff", "\u4e00-\u9fff"
# What Excel and Notepad write, and the letters outside ASCII of each language that uses it. A few lines often read
# equally well in several encodings. The first whose reading is in one language's letters is then taken.
_LEGACY = {
    "cp949": ["\uac00-\ud7af"],
    "euc_jp": [_KANA],
    "cp932": [_KANA],
    "cp1252": ["àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúüªº", "áâãàçéêíóôõúªº", "àèéìíòóùú", "åäæöøé", "áðéíóúýþæö"],
    "gb18030": [_HAN],
    "cp1251": ["а-яёіїєґў"],
    "cp1250": ["ąćęłńóśźż", "áäčďéěíĺľňóôŕřšťúůýž", "áéíóöőúüű", "ăâîşţ", "čćđšž"],
    "cp1254": ["âçğıöşü"],
    "cp1253": ["ά-ώ"],
    "big5": [_HAN],
}
_TIE = 0.05


def detect_encoding(stream: IO[bytes]) -> str:
    """Unicode is never guessed at. UTF-8 is also the answer where nothing fits, so that reading names the bad line."""
    block = stream.read(BLOCK_BYTES)
    # JSON's rule tells UTF-16 and UTF-32 by their mark or their zeros, and holds for any text that begins in ASCII.
    if (unicode := json.detect_encoding(block)) != "utf-8":
        return unicode
    for _ in range(_MAX_BLOCKS_SNIFFED):
        if not block.isascii():
            break
        block = stream.read(BLOCK_BYTES)
    block += stream.readline(BLOCK_BYTES) + stream.read(BLOCK_BYTES) + stream.readline(BLOCK_BYTES)
    return "utf-8" if _is_mostly_utf8(block) else _legacy_encoding(block) or "utf-8"


def _is_mostly_utf8(block: bytes) -> bool:
    """A damaged UTF-8 file must be refused, and not read as something else."""
    runs = re.findall(rb"[\x80-\xff]+", block)
    sound = [run for run in runs if run.decode(errors="ignore").encode() == run]
    return 2 * sum(map(len, sound)) >= sum(map(len, runs))


def _legacy_encoding(block: bytes) -> str | None:
    from charset_normalizer import from_bytes

    lines = b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
    ranked = list(from_bytes(lines, threshold=0.4, cp_isolation=list(_LEGACY), preemptive_behaviour=False))
    best = {str(match) for match in ranked if match.chaos <= ranked[0].chaos + _TIE}
    for name, alphabets in _LEGACY.items():
        text = lines.decode(name, errors="replace")
        if text in best and any(_is_written_in(text, alphabet) for alphabet in alphabets):
            return name
    return ranked[0].encoding if ranked else None


def _is_written_in(text: str, alphabet: str) -> bool:
    letters = re.sub(r"[\W\d\x00-\x7f]", "", text.lower())
    # Much of Japanese is in Chinese characters.
    least_share = 0.2 if alphabet == _KANA else 0.9
    return len(re.findall(f"[{alphabet}]", letters)) >= least_share * len(letters)
