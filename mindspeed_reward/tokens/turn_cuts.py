"""Where a conversation can be cut without changing its tokens, so that a turn which rows share is tokenized once.

A fast tokenizer first cuts a text at its added tokens, and then treats each part by itself.
"""

import re
from collections.abc import Sequence
from typing import Any

_OWN_METHODS = ("__call__", "_call_one", "_encode_plus", "_batch_encode_plus")
_PLAIN_CLASSES = ("PreTrainedTokenizerBase", "PreTrainedTokenizerFast", "TokenizersBackend")
# Past this, the cutting would cost more than it saves.
_MOST_CUTS = 256


class TurnCuts:
    def __init__(self, tokenizer: Any) -> None:
        markers = "|".join(map(re.escape, _markers(tokenizer)))
        self._markers = re.compile(f"({markers})") if markers else None

    def split(self, text: str) -> list[str]:
        """Parts whose tokens, with no special ones added, are together the text's. All but the first begin a turn."""
        if self._markers is None:
            return [text]
        first, *rest = self._markers.split(text, _MOST_CUTS)
        return [first, *(marker + following for marker, following in zip(rest[::2], rest[1::2], strict=True))]


def _markers(tokenizer: Any) -> list[str]:
    """The chat template's added tokens that are always found as they stand, whatever is before them."""
    if not getattr(tokenizer, "is_fast", False) or getattr(tokenizer, "split_special_tokens", False):
        return []
    methods = (getattr(type(tokenizer), name) for name in _OWN_METHODS if hasattr(type(tokenizer), name))
    if any(method.__qualname__.partition(".")[0] not in _PLAIN_CLASSES for method in methods):
        return []
    # Those that are `normalized` are only looked for afterwards, within each part.
    added = [token for token in tokenizer.backend_tokenizer.get_added_tokens_decoder().values() if not token.normalized]
    if any(token.single_word for token in added):
        return []
    template, texts = f"{tokenizer.chat_template} {tokenizer.eos_token}", [token.content for token in added]
    return sorted(
        token.content
        for token in added
        if token.content in template and token.content[:1].strip() and not token.lstrip
        if not _may_overlap(token.content, texts)
    )


def _may_overlap(marker: str, added: Sequence[str]) -> bool:
    """Whether another match could begin with the marker, or run into it from before."""
    return any(
        text.startswith(marker, at) or (at > 0 and marker.startswith(text[at:]))
        for text in added
        if marker[0] in text[1:] or text.startswith(marker)
        for at in range(text == marker, len(text))
    )
