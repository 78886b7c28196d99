"""Loading a tokenizer, and telling whether two of them share a vocabulary."""

import hashlib
import json
from pathlib import Path
from typing import Any

from mindspeed_reward.errors import ModelError, first_line
from mindspeed_reward.model_folders import VOCABULARY_FILES, folder_with, has_tokenizer
from mindspeed_reward.rollout import Vocabulary


def load_tokenizer(name: str | Path, trust_remote_code: bool = False) -> Any:
    """The tokenizer in a folder, or under a hub name. Raises ModelError if there is none."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not has_tokenizer(folder) and not trust_remote_code:
        raise ModelError(f"The folder {name} has no vocabulary, such as tokenizer.json, so it holds no tokenizer.")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises the bare class
        raise ModelError(
            f"The tokenizer {name} cannot be loaded: {first_line(error)} Give a hub name, or a folder whose files "
            "are whole. A tokenizer's own code runs only with `trust_remote_code: true`."
        ) from error


def model_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """The tokenizer of the model in a folder, or of an adapter's base model. None if it has none."""
    folder = folder_with(folder, *VOCABULARY_FILES)
    return load_tokenizer(folder, trust_remote_code) if has_tokenizer(folder) else None


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """What each id means to this tokenizer. It takes about a second for a large one, so keep the result."""
    added = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    ordinary = {token: number for token, number in tokenizer.get_vocab().items() if number not in added}
    digest = hashlib.blake2b(json.dumps(ordinary, sort_keys=True).encode(), digest_size=16).hexdigest()
    return Vocabulary(digest, added)
