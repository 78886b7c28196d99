"""From a model's name to a folder on this machine. No torch is imported here."""

from pathlib import Path

from mindspeed_reward.engine.checkpoints import demo
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model_folders import (  # noqa: F401
    VOCABULARY_FILES,
    WEIGHT_FILES,
    base_folder,
    folder_of,
    folder_with,
    has_tokenizer,
    hub_folder,
)


def locate_model(name: str | Path, revision: str | None = None, with_code: bool = False) -> Path:
    """The folder of `name`: a folder itself, the demo model, or a hub name, which is downloaded on first use.

    An adapter's base model is located too.
    """
    name = str(name)
    if revision is not None and (name == demo.DEMO_MODEL or Path(name).expanduser().is_dir()):
        raise ModelError(f"`revision` picks a version on the hub, and {name} is not a hub name. Remove `revision`.")
    if name == demo.DEMO_MODEL:
        return demo.demo_folder(hub_folder(demo.BACKBONE, demo.BACKBONE_REVISION))
    folder = folder_of(name, revision, with_code)
    base_folder(folder, with_code)
    return folder
