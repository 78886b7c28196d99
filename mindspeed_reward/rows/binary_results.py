"""Output rows in a binary form, for a teacher's arrays, which are large and slow to read as JSON.

It is NumPy's .npz. The member `results` holds the rows as JSON in UTF-8, and in place of each array a row has the name
of the member that holds it.
"""

import io
import json
from collections.abc import Sequence
from typing import Any
from zipfile import BadZipFile

import numpy as np

from mindspeed_reward.types import Reward

MEDIA_TYPE = "application/x-npz"


def pack_results(rewards: Sequence[Reward]) -> bytes:
    members: dict[str, Any] = {}

    def store(array: Any) -> str:
        name = str(len(members))
        members[name] = array.astype(np.int32) if array.dtype == np.int64 else array
        return name

    rows = []
    for reward in rewards:
        row = reward.to_dict(arrays=False)
        if reward.tokens:
            row["tokens"] = {
                scorer: {key: store(array) for key, array in arrays.items()} for scorer, arrays in reward.tokens.items()
            }
        rows.append(row)
    members["results"] = np.frombuffer(json.dumps(rows, default=str).encode(), np.uint8)
    file = io.BytesIO()
    np.savez(file, **members)
    return file.getvalue()


def unpack_results(content: bytes) -> dict[str, Any]:
    """The same as `POST /v1/score` answers in JSON, with arrays in place of lists. Raises ValueError if damaged."""
    try:
        with np.load(io.BytesIO(content)) as members:
            rows = json.loads(members["results"].tobytes())
            for row in rows:
                for arrays in row.get("tokens", {}).values():
                    arrays.update({key: _widened(members[name]) for key, name in arrays.items()})
    except (BadZipFile, EOFError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not output rows in {MEDIA_TYPE}") from error
    return {"results": rows}


def _widened(array: Any) -> Any:
    """Ids travel as int32, and torch indexes with int64."""
    return array.astype(np.int64) if array.dtype == np.int32 else array
