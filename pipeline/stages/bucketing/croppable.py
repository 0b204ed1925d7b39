"""Telling an image or a clip, which can be cropped, from a latent, also before it is fetched."""

from collections.abc import Sequence

from pipeline.core.sample import Sample, address_of, field_names
from pipeline.formats.kinds import ARRAY_EXTENSIONS, PICTURE_EXTENSIONS, extension_of
from pipeline.formats.sizes import has_picture

_NO_PICTURES = ARRAY_EXTENSIONS | {"bin", "h5", "pkl", "pickle"}


def is_croppable(sample: Sample, fetched: Sequence[str]) -> bool:
    """`fetched` is what later stages load: the fields that hold paths, and "" for the address."""
    if has_picture(sample):
        return True
    values = [sample.get(name) for name in fetched or field_names(sample)]
    if not fetched and any(isinstance(v, bytes) or hasattr(v, "shape") for v in values):
        return False
    address = address_of(sample)
    if not any(fetched) and address and address[0].indexed is not None:
        return bool(address[0].indexed.has_picture(address))
    # A record. The URL of an image need not end in an extension.
    kinds = extensions_in(values)
    return not kinds.isdisjoint(PICTURE_EXTENSIONS) or kinds.isdisjoint(_NO_PICTURES)


def extensions_in(values: Sequence[object]) -> set[str]:
    return {extension_of(value.partition("?")[0]) for value in values if isinstance(value, str)}
