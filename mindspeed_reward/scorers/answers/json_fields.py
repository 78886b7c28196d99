"""The `answer` field of a response that is written as JSON.

Models often write JSON that is not valid, with bare line breaks and LaTeX's single backslashes. So only the field
itself is read.
"""

import re
from typing import NamedTuple

from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER, MOST_CANDIDATES

# The second names count only in an object with none of the first.
_KEYS = [
    re.compile(
        rf"""[{{,\n]\s{{0,40}}(["'])(?:(?:final|correct)[_ ]?)?(?:{names})\1\s{{0,8}}:\s{{0,40}}""", re.IGNORECASE
    )
    for names in ("answer|答案", "result|choice|option|prediction")
]
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_QUOTED = re.compile(rf"(?:{_STRING})(?=\s*(?:[,}}]|\Z))", re.DOTALL)
_UNQUOTED = re.compile(r"""[^\n"'{}]+?(?=\s*(?:,\s*["'}]|,?\n|\}))""")
_BRACKET = re.compile(rf"{_STRING}|[\[\]{{}}]", re.DOTALL)
_OBJECT_END = re.compile(r"\}[ \t]*(?:\n|```|\Z)")
# `\frac` and `\times` are LaTeX, though JSON would read a form feed and a tab. So are `\neq` and `\nu`.
_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|(["'\\/])|n(?!(?:eq?|u|ot|otin|abla)\b))""")


class JsonField(NamedTuple):
    # More than one if the object repeats the key. None of them if the value is null or cut off.
    values: list[str]
    # Where the object ends.
    end: int


def answer_field(text: str) -> JsonField | None:
    """The last `answer` or `final_answer` field."""
    if '":' not in text and "':" not in text and '" :' not in text:
        return None
    keys = (list(_KEYS[0].finditer(text)) or list(_KEYS[1].finditer(text)))[-MOST_CANDIDATES:]
    if not keys or "{" not in text[: keys[-1].end()]:
        return None
    last = keys.pop()
    value, end = _value(text, last.end())
    values = [value]
    for key in reversed(keys):
        earlier, earlier_end = _value(text, key.end())
        if key[0].lstrip("{, \n") != last[0].lstrip("{, \n") or text[earlier_end : last.start()].strip("}, \n"):
            break
        values.insert(0, earlier)
        last = key
    closing = _OBJECT_END.search(text, end)
    return JsonField([value for value in dict.fromkeys(values) if value], closing.end() if closing else len(text))


def _value(text: str, start: int) -> tuple[str, int]:
    limit = start + LONGEST_ANSWER
    if quoted := _QUOTED.match(text, start, limit):
        return _ESCAPE.sub(_unescaped, quoted[0][1:-1]).strip(), quoted.end()
    if text.startswith(("[", "{"), start):
        depth = 0
        for bracket in _BRACKET.finditer(text, start, limit):
            depth += (bracket[0] in "[{") - (bracket[0] in "]}")
            if depth == 0:
                return text[start : bracket.end()], bracket.end()
    elif unquoted := _UNQUOTED.match(text, start, start + 200):
        return "" if unquoted[0] in ("null", "None") else unquoted[0], unquoted.end()
    return "", start


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else escape[2] or "\n"
