"""Runs `decode_images(into=)`, for the images that a sample has beside its main one."""

from collections.abc import Callable
from typing import Any

from pipeline.base.errors import ArgumentError, BrokenSample
from pipeline.base.limits import CLIP_PIXELS
from pipeline.base.sample import Sample, Size, file_columns_of, loader_of
from pipeline.media.image.decoding import Method, Placing, decode
from pipeline.media.image_lists import field_of, image_list, matches
from pipeline.media.kinds import IMAGE
from pipeline.runtime.context import Context
from pipeline.stages.decoding.decoder import Decoder, DecodingStage
from pipeline.stages.decoding.decoding_threads import Task
from pipeline.stages.decoding.inputs import Inputs, needs_fetch


class _FurtherInputs(Inputs):
    def find(self, sample: Sample) -> dict[str, str] | None:
        """For a list or a pattern, maps the name of each image to its field. There may be none."""
        assert self.field is not None
        if not self.has_payload and loader_of(sample):
            raise ArgumentError(needs_fetch(self.stage, sample))
        images = image_list(sample, self.field)
        return super().find(sample) if images is None else {n: field_of(n) for n in images}


class FurtherDecoder(Decoder):
    def __init__(
        self,
        stage: DecodingStage,
        size_for: Callable[[bytes], Size | None],
        method: Method,
        context: Context,
    ) -> None:
        assert stage.field is not None and stage.into is not None
        self._field, self._into = stage.field, stage.into
        has_payload = context.flow.has_payload
        inputs = _FurtherInputs(
            "decode_images()", self._into, "image", IMAGE.fields_in, has_payload, self._field
        )
        super().__init__(stage, inputs, context)
        self._size_for = size_for
        self._method = method

    def decoded(self, task: Task) -> tuple[Sample, None]:
        sample = task.sample
        found = self.inputs.find(sample)
        if found is None:
            raise BrokenSample(self.inputs.why_missing(sample))
        read = {self._field, *found.values()}
        # Paths and empty cells go too, so that all samples are left with the same fields.
        paths = {name.rpartition(".")[0] for name in read}
        for name, value in sample.items():
            is_null = value is None and name in file_columns_of(sample)
            is_empty = is_null or (isinstance(value, list) and not value)
            if (is_empty and matches(name, self._field)) or (name in paths and type(value) is str):
                read.add(name)
        if self._into not in read and sample.get(self._into) is not None:
            raise self.inputs.would_overwrite(sample, self._into)
        rest = {name: value for name, value in sample.items() if name not in read}
        images = image_list(sample, self._field)
        if images is None:
            field = found[self._into]
            return rest | {self._into: self._each(task, {field: sample[field]})[0]}, None
        return rest | {self._into: self._each(task, images)}, None

    def _each(self, task: Task, images: dict[str, bytes | None]) -> list[Any]:
        """A list's missing entry stays None, since another list may have something in its place."""
        decoded: list[Any] = []
        pixels = 0
        for number, (name, data) in enumerate(images.items()):
            if data is None:
                decoded.append(None)
                continue
            framing = self.framing(task, f" of {self._into} {number}")
            try:
                image = decode(data, Placing(self._size_for(data), framing), self._method).pixels
            except BrokenSample as error:
                raise BrokenSample(f"in its {name}: {error}") from None
            pixels += image[0].numel()
            CLIP_PIXELS.check(pixels, f"The pixels of its {self._into}", BrokenSample)
            decoded.append(image)
        return decoded
