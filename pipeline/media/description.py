"""`describe`: what shape a sample has, and whether it can be cropped."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from PIL.Image import Image

from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.limits import FRAMES
from pipeline.base.sample import (
    WINDOW,
    Sample,
    SampleLoader,
    address_of,
    as_sample,
    field_extension,
    field_names,
    label,
    loader_of,
)
from pipeline.media import kinds
from pipeline.media.file_types import extension_of, undecodable_image
from pipeline.media.image.header import upright_size
from pipeline.media.image_lists import image_list
from pipeline.media.kinds import CLIP_KINDS, IMAGE_KINDS, Kind
from pipeline.media.shape import AmbiguousSize, Shape
from pipeline.media.stated import stated_shape, with_length
from pipeline.media.video import containers
from pipeline.media.video.time_window import TimeWindow, is_set
from pipeline.media.video.track import NeedsPyAV, why_no_pyav

# Increase this whenever a change may give a sample a different size. Sidecars and states record
# it, so that sizes found under older rules are detected.
SIZE_RULES = 5

_LATENT_EXTENSIONS = kinds.ARRAY_EXTENSIONS | {"bin", "h5", "pkl", "pickle"}


class Description:
    """A sample, described from its own fields. Each file is measured only when it is asked for.

    For a sample without its bytes, a subclass answers from a sidecar or a scan.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._measured: dict[tuple[str, Kind], Shape] = {}

    def shape(self, field: str | None = None, with_frames: bool = False) -> Shape | None:
        """Returns the shape for a bucket table with or without frames, or None if there is none.

        `field` names the file that counts. Raises BrokenSample for bad data.
        """
        if field is not None:
            shape = self.of_field(self._field_for(field), with_frames)
        elif with_frames:
            # An image beside a clip is taken for its thumbnail.
            shape = self.of_clip(with_frames) or self.of_image() or self.stated(with_frames)
        else:
            # A stated size comes first, since a clip is slow to measure and may need PyAV.
            shape = self.of_image() or self.stated(with_frames) or self.of_clip(with_frames)
        if shape is None or with_frames:
            return shape
        return shape.still

    def shapes(self, field: str) -> list[Shape | None] | None:
        """Returns the shapes of a list of images, or of those that a pattern matches, or None."""
        images = image_list(self.sample, field)
        if images is None:
            return None
        is_loaded = any(isinstance(value, bytes) for value in self.sample.values())
        if not (images or is_loaded or field in self.sample) and loader_of(self.sample):
            raise DataError(self.why_unsized())
        return [None if data is None else Shape(*upright_size(data)) for data in images.values()]

    def can_crop(self, field: str | None = None, fetched: Sequence[str] = ()) -> bool:
        """Whether the shape is that of an image or a clip, now or once it is fetched.

        `fetched` lists what later stages will load: the names of fields that hold paths, and "" for
        the bytes at the sample's own address.
        """
        if field is not None and kinds.is_array(self._field_for(field)):
            return False
        if self.holds_picture():
            return True
        if not fetched:
            for name in field_names(self.sample):
                if isinstance(self.sample[name], bytes) or hasattr(self.sample[name], "shape"):
                    return False
        return self.will_get_picture(fetched)

    def holds_picture(self) -> bool:
        for kind in IMAGE_KINDS + CLIP_KINDS:
            if kind.fields_in(self.sample):
                return True
        return self._of_decoded_image() is not None

    def will_get_picture(self, fetched: Sequence[str]) -> bool:
        # An image's URL may have no extension, so an unknown file counts as an image.
        extensions = self._extensions_of_paths(fetched or field_names(self.sample))
        return bool(extensions & kinds.PICTURE_EXTENSIONS) or not extensions & _LATENT_EXTENSIONS

    def by_field(self, wanted: Sequence[Kind]) -> dict[str, Shape]:
        """Measures all the sample's files of these kinds."""
        shapes = {}
        for kind in wanted:
            for field in kind.fields_in(self.sample):
                shapes[field] = self._measure(field, kind)
        return shapes

    def of_image(self) -> Shape | None:
        shapes = self.by_field(IMAGE_KINDS)
        if len(set(shapes.values())) > 1:
            raise sizes_differ(self.sample, shapes)
        return next(iter(shapes.values()), None) or self._of_decoded_image()

    def of_clip(self, with_frames: bool) -> Shape | None:
        try:
            shapes = self.by_field(CLIP_KINDS)
        except NeedsPyAV:
            if with_frames:
                raise
            return None
        if len(set(shapes.values())) > 1:
            raise AmbiguousSize(
                f"The clips in {label(self.sample)}, {list(shapes)}, differ in length or size. "
                "Say which one counts, with size='<field>'."
            )
        return next(iter(shapes.values()), None)

    def stated(self, with_frames: bool) -> Shape | None:
        shape = stated_shape(self.sample, with_frames)
        if with_frames and shape and not shape.is_clip and self.is_record_of_clip():
            if not (is_set(self.sample.get(WINDOW)) and is_set(self.sample.get("fps"))):
                return None  # its length is missing
            shape = with_length(shape.size, FRAMES.value, self.sample["fps"])  # the window gives it
        if shape and shape.is_clip and shape.fps is None and is_set(self.sample.get(WINDOW)):
            return None  # without a rate, seconds do not give frames
        return None if shape is None else self.in_window(shape)

    def in_window(self, shape: Shape) -> Shape:
        """Returns the part of a clip that counts, for a shape that is known without the clip."""
        window = self._window() if shape.is_clip else None
        return window.shape_in(shape) if window else shape

    def of_field(self, field: str, with_frames: bool) -> Shape | None:
        value = self.sample.get(field)
        if value is None:
            return None
        is_loaded_array = kinds.is_array(field) and not isinstance(value, str)
        if isinstance(value, bytes) or is_loaded_array:
            return self._measure(field, kinds.kind_of(field, value, with_frames))
        if isinstance(value, Image):
            return Shape(value.height, value.width)
        raise ArgumentError(
            f"size={field!r} must name an image, a clip or an array's file, but in "
            f"{label(self.sample)} it is a {type(value).__name__}. Pass a function that returns "
            "(height, width)."
        )

    def files(self) -> set[str]:
        """Returns the fields that may have a size. Paths and other text have none."""
        return {name for name, value in self.sample.items() if not isinstance(value, str | None)}

    def arrays(self) -> list[str]:
        return sorted(filter(kinds.is_array, self.files()))

    def is_record_of_clip(self) -> bool:
        """Whether the sample has no bytes, the path of a clip, and no path of an image."""
        if any(isinstance(value, bytes) for value in self.sample.values()):
            return False
        extensions = self._extensions_of_paths(field_names(self.sample))
        return bool(extensions & kinds.VIDEO_EXTENSIONS) and not extensions & kinds.IMAGE_EXTENSIONS

    def unsized(self) -> DataError:
        """Returns the error for a sample that needs a shape, and has none."""
        return DataError(f"{self.why_unsized()} Or pass size=, or skip_unsized=True.")

    def why_unsized(self) -> str:
        sample = self.sample
        start = f"Found no size for {label(sample)}"
        address = address_of(sample)
        if address and address[0].is_folder and "txt" not in sample:
            return (
                f"{start}: the size of a loose file is unknown until it is loaded. Put fetch() "
                "before this stage."
            )
        undecodable = undecodable_image(sample)
        if undecodable:
            return f"{start}: {undecodable}."
        if kinds.VIDEO.fields_in(sample) and why_no_pyav():
            return f"{start}. {why_no_pyav()}."
        with suppress(DataError):
            if is_set(sample.get(WINDOW)) and stated_shape(sample, with_frames=False):
                return f"{start}: to count the frames of a __window__, its record also needs fps."
            if self.is_record_of_clip() and stated_shape(sample, with_frames=False):
                return f"{start}: the record of a clip also needs num_frames, and its fps."
        why = (
            f"{start}, whose fields are {field_names(sample)}. It needs an image, a clip, or width "
            "and height in its json or fields."
        )
        arrays = self.arrays()
        return f"{why} To take the size of an array, name one of {arrays}." if arrays else why

    def _field_for(self, name: str) -> str:
        """Returns the field that a user's name refers to. The name may omit the extension."""
        has_extension = field_extension(name) in kinds.MEDIA_EXTENSIONS
        if has_extension or isinstance(self.sample.get(name), bytes):
            return name
        found = kinds.fields_named(name, self.files())
        return found[0] if len(found) == 1 else name

    def _measure(self, field: str, kind: Kind) -> Shape:
        if (field, kind) not in self._measured:
            window = self._window() if kind is kinds.VIDEO else None
            measure = partial(containers.measure, window=window) if window else kind.measure
            self._measured[field, kind] = measure(field, self.sample[field])
        return self._measured[field, kind]

    def _window(self) -> TimeWindow | None:
        return TimeWindow.parse(self.sample[WINDOW]) if WINDOW in self.sample else None

    def _of_decoded_image(self) -> Shape | None:
        """The shape of an image that `wds.decode("pil")` has opened."""
        for value in self.sample.values():
            if isinstance(value, Image):
                return Shape(value.height, value.width)
        return None

    def _extensions_of_paths(self, fields: Iterable[str]) -> set[str]:
        values = [self.sample.get(field) for field in fields]
        return {extension_of(path.partition("?")[0]) for path in values if isinstance(path, str)}


class Describer(SampleLoader):
    """A loader that has measured the shard's samples beforehand."""

    @abstractmethod
    def describe(self, sample: Sample) -> Description: ...

    @abstractmethod
    def check_length_was_known(self, sample: Sample) -> None:
        """Raises if a sample that turns out to be a clip may have been described as an image."""


def describe(sample: Sample) -> Description:
    own = Description(sample)
    loader = loader_of(sample)
    if isinstance(loader, Describer) and not own.holds_picture():
        return loader.describe(sample)
    return own


def sizes_differ(sample: Sample, shapes: Mapping[str, Shape]) -> DataError:
    sizes = {field: shape.size for field, shape in shapes.items()}
    return AmbiguousSize(
        f"The images in {label(sample)} differ in size: {sizes}. "
        "Say which one counts, with size='<field>'."
    )


def size_of(sample: Sample, field: str | None = None) -> Any:
    """Returns an image's upright (height, width), or a clip's (frames, height, width).

    It reads the header and decodes nothing. A sample without its bytes has the size that its
    sidecar or its record states. With a `__window__`, only that part of a clip counts. The size of
    an array is its last two dimensions, or the last three of (channels, frames, height, width). See
    docs/decoding.md#the-size-of-an-array.

    It raises `BrokenSample` if the file is broken, and `PipelineError` if the sample has no size.

    Args:
        sample: A sample from any reading stage.
        field: The image, clip or array to measure, if the sample has several. By default a clip is
            preferred to an image. If the sample has neither and states no size, its only array is
            measured. A pattern such as "ref*", or a field that holds a list of images, gives a list
            of sizes, in the order of `decode_images(into=)`.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wide = samples.compose(wds.select(lambda sample: wp.size_of(sample)[-1] >= 512))
        >>> height, width = wp.size_of(next(iter(wide)))
        >>> width >= 512
        True
    """
    description = describe(as_sample(sample, "size_of()"))
    shapes = None if field is None else description.shapes(field)
    if shapes is not None:
        return [None if shape is None else shape.size for shape in shapes]
    shape = description.shape(field, with_frames=True)
    if shape is None and field is None:
        arrays = description.arrays()
        if len(arrays) == 1:
            shape = description.shape(arrays[0], with_frames=True)
    if shape is None:
        raise DataError(description.why_unsized())
    if not shape.is_clip:
        return shape.height, shape.width
    size = ClipSize((shape.frames, shape.height, shape.width))
    size.fps = shape.fps
    return size


class ClipSize(tuple[int, ...]):
    """A clip's size as a tuple. It keeps the frame rate, in case a `size=` function returns it."""

    fps: float | None = None

    def as_shape(self) -> Shape:
        frames, height, width = self
        return Shape(height, width, frames, self.fps, is_clip=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle as a plain tuple, because users may store it and this class is private.
        return tuple, (tuple(self),)
