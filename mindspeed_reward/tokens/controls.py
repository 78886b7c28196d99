"""A tokenizer's control tokens in text: telling real ones from copies that a policy spelt out letter by letter."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from mindspeed_reward.tokens.markers import MARKER, any_of

# A spelt-out control token gets its first character moved to this private plane, so that no marker matches it.
_PRIVATE_PLANE = 0xF0000
_MOVED = re.compile("\ue001([\U000f0000-\U000fffff])")
_ALIAS = re.compile("<\ue002([\U000f0000-\U000fffff])>")


class ControlTokens:
    """Makes "marked" text, in which each real control token looks like a marker, and no spelt-out one does."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special_ids = {number for number, token in added.items() if token.special}
        specials = [str(added[number]) for number in self._special_ids]
        self._special = re.compile(any_of(specials))
        # A token such as `⟦end⟧` is given a name in angle brackets.
        self._unusual = sorted(token for token in specials if token.strip() and not MARKER.fullmatch(token))
        self._unusual_pattern = re.compile(any_of(self._unusual))
        # The tokens that `skip_special_tokens` deletes, and all the added ones, as marked text has them.
        self.specials = frozenset(map(self.mark, specials))
        self.added = frozenset(self.mark(str(token)) for token in added.values())

    def text(self, ids: Sequence[int]) -> str:
        """Tokens as plain text, with their control tokens."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def mark(self, text: str) -> str:
        """For text that comes without its tokens, so that every control token in it counts as real."""
        return self._unusual_pattern.sub(
            lambda token: f"<\ue002{chr(_PRIVATE_PLANE + self._unusual.index(token[0]))}>", text
        )

    def marked_text(self, ids: Sequence[int]) -> str:
        text = self.text(ids)
        if len(self._special.findall(text)) == sum(map(self._special_ids.__contains__, ids)):
            return self.mark(text)
        pieces = []
        for is_special, tokens in groupby(ids, self._special_ids.__contains__):
            piece = self.text(list(tokens))
            pieces.append(self.mark(piece) if is_special else self._special.sub(_hidden, piece))
        return "".join(pieces)

    def restore(self, marked: str) -> str:
        """The plain text behind a marked one."""
        if "\ue001" in marked:
            marked = _MOVED.sub(lambda moved: chr(ord(moved[1]) - _PRIVATE_PLANE), marked)
        if "\ue002" in marked:
            marked = _ALIAS.sub(self._named_by, marked)
        return marked

    def _named_by(self, alias: re.Match[str]) -> str:
        number = ord(alias[1]) - _PRIVATE_PLANE
        return self._unusual[number] if number < len(self._unusual) else alias[0]


def _hidden(token: re.Match[str]) -> str:
    first = ord(token[0][0])
    return f"\ue001{chr(_PRIVATE_PLANE + first)}{token[0][1:]}" if first <= 0xFFFF else token[0]
