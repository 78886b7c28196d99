"""Keeping a row's text from being read as the tags around it, or as a chat template's control tokens."""

import re
from collections.abc import Iterable

# A server reads these as the end of a turn, or as an image's place, wherever they stand.
_CONTROL_TOKENS = (
    r"<(?=[|\uff5c]|\w{1,30}\|>|/?s>|(?:start|end)_of_(?:turn|image)>|(?:seed:)?[be]os>|image>|</?SYS>>)",
    r"\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_RESULTS|TOOL_CALLS|AVAILABLE_TOOLS)\]|gMASK\])",
)
# A judge does not see these, and some tokenizers turn the wide brackets into plain ones.
_INVISIBLE = r"\u00ad\u200b-\u200f\u2060-\u2064\ufeff"
_OPEN, _CLOSE = r"<\uff1c\ufe64", r">\uff1e\ufe65"


class Fences:
    """Escapes the given tags and control tokens wherever they stand in a row's text."""

    def __init__(self, tags: Iterable[str], control_tokens: Iterable[str] = ()) -> None:
        names = "|".join(f"[{_INVISIBLE}]*".join(map(re.escape, tag)) for tag in sorted(set(tags)))
        gap, slash = rf"[\s{_INVISIBLE}]", r"[/\uff0f]"
        # An opening tag needs its bracket or an attribute, so that `i < turn` in a program stays as it is.
        opening = rf"{gap}*(?:{names})(?:{gap}*/?[{_CLOSE}]|\s[^<>\n]{{0,200}}[{_CLOSE}]|\s+\w+\s*=)"
        closing = rf"{gap}*{slash}(?:{gap}|{slash})*(?:{names})(?![\w-])"
        markup = [rf"(?i:[{_OPEN}](?={closing}|{opening}))", *_CONTROL_TOKENS]
        if tokens := "|".join(map(re.escape, control_tokens)):
            markup.append(rf"(?s:(?={tokens}).)")
        self._markup = re.compile("|".join(markup))

    def escape(self, text: str) -> str:
        escaped = self._markup.sub(lambda start: "&lt;" if start[0] == "<" else f"&#{ord(start[0])};", text)
        return escaped.encode(errors="replace").decode()
