"""Where a sample's size comes from."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from PIL.Image import Image

from pipeline.core.errors import BrokenSample, DataError
from pipeline.core.sample import Sample, Size, label
from pipeline.formats.compression import is_compressed, whole_content
from pipeline.formats.image_header import image_fields, upright_size

# Raised whenever the same sample may be given another size than before, so that what was stored
# under the old rules can be told: sidecars, and the survey in a state.
SIZE_RULES = 2


def sizes_of_images(sample: Sample) -> dict[str, Size]:
    """The upright size in the header of each of the sample's images."""
    return {name: upright_size(sample[name]) for name in image_fields(sample)}


def size_of_image(sample: Sample) -> Size | None:
    names = image_fields(sample)
    if len(names) == 1:
        return upright_size(sample[names[0]])
    sizes = sizes_of_images(sample)
    if len(set(sizes.values())) > 1:
        raise sizes_differ(sample, sizes)
    return next(iter(sizes.values()), None)


def sizes_differ(sample: Sample, sizes: Mapping[str, Size]) -> DataError:
    return DataError(
        f"The images in {label(sample)} differ in size: {sizes}. "
        "Say which one counts, with size='<field>'."
    )


def size_of_decoded(sample: Sample) -> Size | None:
    """The size of an image that `wds.decode("pil")` has opened."""
    images = (value for value in sample.values() if isinstance(value, Image))
    return next(((image.height, image.width) for image in images), None)


def stated_size(sample: Sample) -> Size | None:
    """The size in the sample's own fields or its JSON, or in their first entry of `images`."""
    stated = (size_in(json_in(sample, name)) for name in json_fields(sample))
    return size_in(sample) or next(filter(None, stated), None)


def json_fields(sample: Sample) -> Iterator[str]:
    """`json` first, and then such as `mp4.json` and `json.gz`."""
    if "json" in sample:
        yield "json"
    yield from (name for name in sample if name.endswith((".json", "json.gz")))


def json_in(sample: Sample, field: str) -> Any:
    value = sample[field]
    try:
        if isinstance(value, bytes) and is_compressed(value):
            value = whole_content(iter([value]), value, field)
        return json.loads(value) if isinstance(value, (bytes, str)) else value
    except (ValueError, RecursionError, DataError) as error:
        raise BrokenSample(f"its {field} is not valid ({error})") from None


def size_in(fields: Any) -> Size | None:
    if not isinstance(fields, dict):
        return None
    height, width = fields.get("height"), fields.get("width")
    if height is not None and width is not None:
        return as_size(height, width)
    images = fields.get("images")
    return size_in(images[0]) if isinstance(images, list) and images else None


def as_size(height: Any, width: Any) -> Size:
    try:
        size = int(float(height)), int(float(width))
        if min(size) > 0 and size == (float(height), float(width)):
            return size
    except (TypeError, ValueError, OverflowError):
        pass
    raise BrokenSample(f"its size is given as {height!r} x {width!r}")
