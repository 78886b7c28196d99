"""A vision model's processor: pictures to its inputs, and conversations to its text."""

from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoProcessor

from mindspeed_reward import images
from mindspeed_reward.errors import InputError, ModelError, first_line
from mindspeed_reward.model_folders import folder_with, quiet_transformers
from mindspeed_reward.tokens.ids import TOKEN_TYPES, ProcessedImage

_REMEMBERED = 8  # a prepared picture can take 50 MB


def load_processor(folder: Path) -> Any:
    with quiet_transformers():
        return AutoProcessor.from_pretrained(folder_with(folder, "*processor_config.json"), trust_remote_code=False)


class Prepared(NamedTuple):
    image: ProcessedImage
    text: str  # what stands in the place of the template's mark


class ImageProcessor:
    """To a ChatTemplate, this is a tokenizer."""

    def __init__(self, folder: Path, image_token: int) -> None:
        try:
            self._processor = load_processor(folder)
            self._mark, self._pixels = str(self._processor.image_token), self._processor.image_processor
        except Exception as error:  # a missing library or file, or only a tokenizer
            cause = first_line(error)
            raise ModelError(f"its image processor cannot be loaded ({cause})") from error
        self._image_token = image_token
        self._prepared: OrderedDict[str, Prepared] = OrderedDict()
        self.chat_template = self._processor.chat_template or self._processor.tokenizer.chat_template

    def apply_chat_template(self, turns: list[dict[str, Any]], **options: Any) -> str:
        if self._needs_parts:
            turns = [
                turn | {"content": [{"type": "text", "text": text}]}
                if isinstance(text := turn["content"], str)
                else turn
                for turn in turns
            ]
        return self._render(turns, **options)

    def prepare(self, picture: images.Image) -> Prepared:
        """Raises InputError for a picture that cannot be read."""
        key = picture.digest
        if key not in self._prepared:
            self._prepared[key] = self._process(picture.open(), key)
        self._prepared.move_to_end(key)
        if len(self._prepared) > _REMEMBERED:
            self._prepared.popitem(last=False)
        return self._prepared[key]

    def expand(self, text: str, pictures: list[Prepared], is_whole: bool = True) -> str:
        """The template's text, with each picture's tokens in the place of its mark."""
        first, *rest = text.split(self._mark)
        if is_whole and len(rest) != len(pictures):
            raise InputError(f"the row has {len(pictures)} images, but its text has {self._mark} {len(rest)} times")
        return first + "".join(picture.text + after for picture, after in zip(pictures, rest, strict=False))

    def sample_picture(self) -> tuple[ProcessedImage, list[int]]:
        """Noise that is quick to encode, and its tokens."""
        import PIL.Image

        noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (84, 112, 3), dtype=np.uint8))
        whole = {"do_image_splitting": False} if hasattr(self._pixels, "do_image_splitting") else {}
        image, text = self._process(noise, "noise", **whole)
        return image, self._processor.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _render(self, turns: list[dict[str, Any]], **options: Any) -> str:
        tokenizer = self._processor.tokenizer
        return tokenizer.apply_chat_template(turns, chat_template=self.chat_template, **options)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates write nothing for a content that is plain text."""
        try:
            return "a few words" not in self._render([{"role": "user", "content": "a few words"}], tokenize=False)
        except Exception:  # templates raise whatever they like
            return True

    def _process(self, picture: Any, key: str, **options: Any) -> Prepared:
        with quiet_transformers():
            outputs = self._processor(
                text=[self._mark], images=[[picture]], add_special_tokens=False, return_tensors="pt", **options
            )
        inputs = {name: np.asarray(value) for name, value in outputs.items() if name != "attention_mask"}
        tokens = inputs.pop("input_ids")[0]
        is_image = tokens == self._image_token
        if any((inputs.pop(name)[0] != is_image).any() for name in TOKEN_TYPES if name in inputs):
            raise InputError("this model's processor gives its tokens types that we cannot reproduce")
        text = self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return Prepared(ProcessedImage(key.encode(), int(is_image.sum()), inputs), text)
