"""Detects whether a sample is an image or a clip, which can be cropped, or a latent."""

from collections.abc import Sequence

from pipeline.base.sample import Sample, address_of, field_names
from pipeline.media.kinds import ARRAY_EXTENSIONS, PICTURE_EXTENSIONS, extension_of
from pipeline.media.sizes import has_picture

_LATENT_EXTENSIONS = ARRAY_EXTENSIONS | {"bin", "h5", "pkl", "pickle"}


def is_croppable(sample: Sample, fetched: Sequence[str]) -> bool:
    """Whether the sample has an image or a clip, or will have one after `fetch`.

    `fetched` lists what later stages will load: the names of fields that hold paths, and "" for
    the bytes at the sample's own address.
    """
    if has_picture(sample):
        return True
    values = [sample.get(name) for name in fetched or field_names(sample)]
    if not fetched and any(isinstance(v, bytes) or hasattr(v, "shape") for v in values):
        return False
    address = address_of(sample)
    if not any(fetched) and address and address[0].indexed is not None:
        return bool(address[0].indexed.has_picture(address))
    # This is a record. An image's URL may have no extension, so an unknown file counts as an image.
    kinds = extensions_in(values)
    return not kinds.isdisjoint(PICTURE_EXTENSIONS) or kinds.isdisjoint(_LATENT_EXTENSIONS)


def extensions_in(values: Sequence[object]) -> set[str]:
    return {extension_of(value.partition("?")[0]) for value in values if isinstance(value, str)}
