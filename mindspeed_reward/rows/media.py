"""Finding a row's images, in its messages' parts or in a column, and where in the conversation each belongs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from mindspeed_reward.errors import InputError
from mindspeed_reward.images import Image
from mindspeed_reward.messages import Message, Part
from mindspeed_reward.rows.cells import parse_collection
from mindspeed_reward.rows.content import IMAGE_PARTS, describe, plain
from mindspeed_reward.sample import Sample

IMAGE_COLUMNS = ("images", "image")

# Where verl and LLaMA-Factory mark an image's place in a text.
_MARK = "<image>"
# `image` is also what data sets of software tasks call a container's name.
_NAMES_A_PICTURE = re.compile(r"\Adata:image/|\.(png|jpe?g|gif|webp|bmp|tiff?|image)\Z", re.IGNORECASE)


class Media(NamedTuple):
    images: tuple[Image, ...] = ()
    # What tells the prompt's media from another prompt's.
    of_prompt: tuple[str, ...] = ()
    error: str | None = None


def read_media(sample: Sample, folder: Path | None, known: Sequence[Image] = ()) -> Media:
    """An image of `known` is used where it is the same one. Raises InputError for a file where `folder` is None."""
    parts, column = list(_media_parts(sample.messages)), _column_values(sample.columns)
    if not parts and not column:
        return Media()
    slots = [_source(part) for part in parts if part["type"] in IMAGE_PARTS]
    others = [part for part in parts if part["type"] not in IMAGE_PARTS]
    errors = [f"the row has a part of type {part['type']!r}, and only text and images can be read" for part in others]
    empty = sum(slot is None for slot in slots)
    # TRL puts the column's images into the messages, and still passes the column.
    if slots and empty != len(column) and (empty or len(column) > len(slots)):
        errors.append(
            f"the messages have {len(slots)} image parts, {empty} of them empty, and `images` has {len(column)}"
        )
    unplaced = iter(column)
    sources = [next(unplaced, None) if slot is None else slot for slot in slots] or column
    prompts_parts = list(_media_parts(sample.prompt_messages))
    in_prompt = sum(part["type"] in IMAGE_PARTS for part in prompts_parts) if slots else len(column)
    images, of_prompt = [], [repr(part) for part in prompts_parts if part["type"] not in IMAGE_PARTS]
    for place, source in enumerate(sources):
        if (image := _as_image(source, folder)) is None:
            errors.append(f"an image must be a path, a data URL, bytes or a PIL image, but one is {describe(source)}")
        else:
            images.append(next((other for other in known if _is_same(other, image)), image))
        if place < in_prompt and sample.group is None:
            of_prompt.append(repr(source) if image is None else images[-1].digest)
    return Media(tuple(images), tuple(of_prompt), errors[0] if errors else None)


def with_images(messages: Sequence[Message], images: Iterable[Any]) -> list[Message]:
    """The messages with each of a sample's images as the part `{"type": "image", "image": ...}`, in its place."""
    images = list(images)
    if images and not any(_media_parts(messages)):
        messages = _with_empty_parts(messages, len(images))
    unplaced = iter(images)

    def filled(part: Part) -> Part:
        return {"type": "image", "image": next(unplaced, None)} if part["type"] in IMAGE_PARTS else part

    return [
        {**message, "content": list(map(filled, parts))} if isinstance(parts := message["content"], list) else message
        for message in messages
    ]


def _with_empty_parts(messages: Sequence[Message], count: int) -> list[Message]:
    """At the marks, if there is one for each image, and otherwise before the user's first words."""
    pieces = [
        [message["content"]] if message["role"] == "assistant" else str(message["content"]).split(_MARK)
        for message in messages
    ]
    if sum(map(len, pieces)) - len(pieces) != count:
        first = next((place for place, message in enumerate(messages) if message["role"] == "user"), 0)
        pieces = [[""] * count * (place == first) + [message["content"]] for place, message in enumerate(messages)]
    placed = list(messages)
    for place, texts in enumerate(pieces):
        if len(texts) > 1:
            parts: list[Part] = list(chain(*(({"type": "image"}, {"type": "text", "text": text}) for text in texts)))
            placed[place] = {**messages[place], "content": [part for part in parts[1:] if part.get("text") != ""]}
    return placed


def _media_parts(messages: Iterable[Message]) -> Iterator[Part]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if part["type"] != "text")


def _column_values(columns: Mapping[str, Any]) -> list[Any]:
    for name in IMAGE_COLUMNS:
        value = plain(columns.get(name))
        if isinstance(value, str):
            value = parse_collection(value) if value.startswith("[") else value
        if value is None or (isinstance(value, float) and value != value):
            continue
        values = [source for item in (value if isinstance(value, list) else [value]) if (source := _source(item))]
        if name == "image":
            values = [item for item in values if not isinstance(item, str) or _NAMES_A_PICTURE.search(item)]
        if values:
            return values
    return []


def _source(given: Any) -> Any:
    """What holds the image in a part or in a data set's cell, or None."""
    if not isinstance(given, Mapping):
        return given
    if given.get("type") == "base64":
        return f"data:{given.get('media_type')};base64,{given.get('data')}"
    if given.get("base64"):
        return f"data:image/png;base64,{given['base64']}"
    keys = ("bytes", "image", "image_url", "url", "path", "source")
    inner = next((given[key] for key in keys if given.get(key) is not None), None)
    return _source(inner) if inner is not None else None if given.keys() <= {"type", "text", *keys} else given


def _as_image(source: Any, folder: Path | None) -> Image | None:
    if isinstance(source, bytes | bytearray):
        return Image(bytes(source))
    if hasattr(source, "getpalette") or (isinstance(source, str) and source.startswith(("data:", "http:", "https:"))):
        return Image(source)
    if not isinstance(source, str | Path) or "\0" in str(source):
        return None
    if folder is None:
        raise InputError(f"an image is {describe(source)}, and a request cannot name a file. Send it as a data URL.")
    path = Path(unquote(source[len("file://") :]) if str(source).startswith("file://") else source)  # type: ignore[index]
    return Image((folder / path if os.path.exists(folder / path) else path).absolute())


def _is_same(known: Image, image: Image) -> bool:
    return known.source is image.source or (isinstance(image.source, str | Path) and known.source == image.source)
