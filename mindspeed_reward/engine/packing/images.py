"""Different pictures have the same image tokens. In the tree, each has a negative token of its own instead."""

from collections import OrderedDict
from itertools import count

import numpy as np

from mindspeed_reward.engine.interface import Request
from mindspeed_reward.tokens.ids import Tokens

_MOST_REMEMBERED = 2**16


class ImageTokens:
    """Gives each picture its token. None is given twice, so a picture that was forgotten is only computed again."""

    def __init__(self, image_token: int | None) -> None:
        self._image_token = image_token
        self._known: OrderedDict[bytes, int] = OrderedDict()
        self._unused = count(-1, -1)

    def distinguish(self, request: Request) -> Tokens:
        """The row's tokens for the tree. Raises ValueError unless the pictures fill the image tokens exactly."""
        tokens = np.asarray(request.tokens, np.int32)
        if not request.images:
            return tokens
        if self._image_token is None:
            raise ValueError("the row has images, and this model cannot see")
        places = tokens == self._image_token
        counts = [image.tokens for image in request.images]
        if places.sum() != sum(counts):
            raise ValueError(f"the row has {places.sum()} image tokens, but its images fill {sum(counts)}")
        tokens = tokens.copy()
        tokens[places] = np.repeat([self._token_of(image.key) for image in request.images], counts)
        return tokens

    def _token_of(self, key: bytes) -> int:
        token = self._known.pop(key) if key in self._known else next(self._unused)
        self._known[key] = token  # now the most recent
        if len(self._known) > _MOST_REMEMBERED:
            self._known.popitem(last=False)
        return token
