"""Where a sample's size comes from."""

import json
from typing import Any

from PIL.Image import Image

from pipeline.core.errors import BrokenSample, DataError
from pipeline.core.sample import Sample, Size, label
from pipeline.formats.image_header import image_fields, upright_size


def size_of_image(sample: Sample) -> Size | None:
    """The upright size in the header of the sample's image, if it has one."""
    names = image_fields(sample)
    if len(names) == 1:
        return upright_size(sample[names[0]])
    sizes = {name: upright_size(sample[name]) for name in names}
    if len(set(sizes.values())) > 1:
        raise DataError(
            f"The images in {label(sample)} differ in size: {sizes}. "
            "Say which one counts, with size='<field>'."
        )
    return next(iter(sizes.values()), None)


def size_of_decoded(sample: Sample) -> Size | None:
    """The size of an image that `wds.decode("pil")` has opened."""
    images = (value for value in sample.values() if isinstance(value, Image))
    return next(((image.height, image.width) for image in images), None)


def stated_size(sample: Sample) -> Size | None:
    """The size in the sample's own fields or its `json`, or in their first entry of `images`."""
    return _stated_in(sample) or _stated_in(json_of(sample))


def json_of(sample: Sample) -> Any:
    value = sample.get("json")
    try:
        return json.loads(value) if isinstance(value, (bytes, str)) else value
    except (ValueError, RecursionError) as error:
        raise BrokenSample(f"its json is not valid ({error})") from None


def _stated_in(fields: Any) -> Size | None:
    if not isinstance(fields, dict):
        return None
    height, width = fields.get("height"), fields.get("width")
    if height is not None and width is not None:
        return as_size(height, width)
    images = fields.get("images")
    return _stated_in(images[0]) if isinstance(images, list) and images else None


def as_size(height: Any, width: Any) -> Size:
    try:
        size = int(float(height)), int(float(width))
        if min(size) > 0 and size == (float(height), float(width)):
            return size
    except (TypeError, ValueError, OverflowError):
        pass
    raise BrokenSample(f"its size is given as {height!r} x {width!r}")
