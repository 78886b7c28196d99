"""The largest input that we take. Past these, a file is refused before it can exhaust memory or disk."""

from typing import Any

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_NESTING = 100
MAX_GROUP_RESPONSES = 100_000
MAX_DECOMPRESSED_BYTES = 2**40

ROW_TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
NESTED_TOO_DEEPLY = f"lists and objects are nested deeper than the limit of {MAX_NESTING} levels."


def nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, (dict, list, tuple))]
        if not level:
            return False
    return True
