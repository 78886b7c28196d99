"""Values that a table could only keep as text: lists and objects written as JSON, or as Python prints them."""

import ast
import json
import re
import warnings
from typing import Any

from mindspeed_reward.rows.columns import fold_name
from mindspeed_reward.rows.limits import nested_too_deeply

# In these columns `[0, 1]` is an interval or a vector, not a list of values.
ANSWER_COLUMNS = {"answer", "gts", "gold", "ground_truth", "label", "labels", "reference", "solution", "target"}
# Python's parser takes a few hundred bytes of memory for each character.
_MAX_PYTHON_LITERAL = 2**20
_PYTHON_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?:array|np\.\w+)\(|,\s*dtype=[\w'<]+(?=\))|[\w.+-]+|\S"""
)


class Cell(str):
    """Text from a CSV or TSV file, where nothing says whether it was text before it was saved."""


def parse_collection(text: str) -> list[Any] | dict[str, Any] | None:
    """The list or object that `text` spells, or None."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = _parse_python_literal(text)
    return value if isinstance(value, (list, dict)) and not nested_too_deeply(value) else None


def _parse_python_literal(text: str) -> Any:
    if len(text) > _MAX_PYTHON_LITERAL:
        return None
    # NumPy prints no commas between items, and Python would read ['a' 'b'] as ['ab'].
    tokens: list[str] = []
    for token in _PYTHON_TOKEN.findall(text):
        if token.startswith(",") and "dtype" in token:
            continue
        if token.endswith("("):  # `array([1], dtype=object)` is read as `([1])`
            token = "("
        if token in ("...", "'", '"'):
            return None
        if tokens and tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")
        tokens.append(token)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # LaTeX is full of invalid escapes
            return json.loads(json.dumps(ast.literal_eval("".join(tokens))))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def column_value(name: str, cell: Cell) -> Any:
    """What a scorer gets for a cell: None if it is empty, the list or object that it spells, or else its text."""
    if not cell:
        return None
    value = parse_collection(cell)
    if value is None or (fold_name(name) in ANSWER_COLUMNS and not _holds_text(value)):
        return str(cell)
    return value


def _holds_text(value: Any) -> bool:
    return any(map(_holds_text, value)) if isinstance(value, (list, dict)) else isinstance(value, str)
