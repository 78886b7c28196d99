"""The text behind the policy's tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindspeed_reward.engine.checkpoints.hub import has_tokenizer
from mindspeed_reward.errors import ConfigError, ModelError, RowError
from mindspeed_reward.tokens.transcripts import Transcripts
from mindspeed_reward.workers.dock.loop import Dispatch

# Dock columns that hold one number. Every other additional key holds tokens.
_NUMBER_COLUMNS = ("categories", "tool_call_num")


class PolicyText:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is a Hugging Face one, or the orchestrator's wrapper around it."""
        self.tokenizer: Any = tokenizer if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", None)
        if not hasattr(self.tokenizer, "decode"):
            raise ConfigError(f"The policy's tokenizer is a {type(tokenizer).__name__}. Pass a Hugging Face tokenizer.")
        self.transcripts = Transcripts(self.tokenizer)

    def decode(self, ids: Sequence[int], row: int, column: str) -> str:
        if ids and min(ids) < 0:
            raise RowError(f"Row {row} of the dock has {min(ids)} in {column}, which should hold token ids.")
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def differs_from(self, other: Any) -> bool:
        """Whether the same conversation would be other tokens for a model with this tokenizer."""
        same_template = getattr(self.tokenizer, "chat_template", None) == getattr(other, "chat_template", None)
        return not same_template or self.tokenizer.get_vocab() != other.get_vocab()


def configured_tokenizer(megatron_config: Any, trust_remote_code: bool = False) -> Any:
    """The tokenizer at `tokenizer_name_or_path`, or None if that is not set."""
    path = getattr(megatron_config, "tokenizer_name_or_path", None)
    if not path:
        return None
    from transformers import AutoTokenizer

    try:
        # From a folder with no vocabulary, transformers would make up an empty tokenizer.
        if Path(path).is_dir() and not trust_remote_code and not has_tokenizer(Path(path)):
            raise ValueError("the folder has no vocabulary")
        return AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise ModelError(f"No tokenizer can be read at tokenizer_name_or_path ({path}): {error}") from error


def decoded_columns(text: PolicyText | None, dispatch: Dispatch, place: int, names: Sequence[str]) -> dict[str, Any]:
    """One row's cells: tokens as text (or as a list, with no tokenizer), and single numbers as they are."""
    cells: dict[str, Any] = {}
    for name in names:
        cell = dispatch.columns[name][place]
        values = cell.tolist()
        if name in _NUMBER_COLUMNS or (cell.is_floating_point() and len(values) == 1):
            cells[name] = values[0]
        elif text is None or (cell.is_floating_point() and values):
            cells[name] = values
        else:
            cells[name] = text.decode(values, dispatch.indexes[place], name)
    return cells
