"""Finds the fields that a decoding stage reads, and raises if they show a wrong chain."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.sample import (
    SOURCE,
    Sample,
    field_extension,
    field_names,
    has_table_payload,
    label,
)
from pipeline.media.file_types import undecodable_image
from pipeline.media.kinds import ARRAY_EXTENSIONS, IMAGE_EXTENSIONS, VIDEO, fields_named

GEOMETRY = ("original_size", "crop_top_left", "crop_box")
_SAMPLES_TO_GIVE_UP = 16  # from a source that has never supplied an image; fewer may be bad luck


@dataclass
class Inputs:
    stage: str  # the stage's name in messages
    output: str  # the field that the stage writes, unless `names` are given
    takes: str  # what messages call the stage's input
    recognise: Callable[[Sample], list[str]]  # finds the input if no argument names it
    has_payload: bool  # whether an earlier stage loads the samples' bytes
    field: str | None = None
    names: Sequence[str] = ()  # the keys of `fields=`

    def __post_init__(self) -> None:
        self._outputs = self.names or [self.output]
        self.further: set[str] = set()  # the fields that earlier stages have decoded `into`
        self._sources_with_images: set[Any] = set()
        self._lacking: Counter[Any] = Counter()  # by source

    def find(self, sample: Sample) -> dict[str, str] | None:
        """Maps each output to its encoded field. Returns None if the sample lacks one of them."""
        found = {}
        for output in self._outputs:
            fields = self._candidates(sample, output)
            if len(fields) != 1 or not isinstance(sample[fields[0]], bytes):
                self._check_is_only_missing(sample, output, fields)
                return None
            found[output] = fields[0]
        return found

    def _candidates(self, sample: Sample, output: str) -> list[str]:
        wanted = output if self.names else self.field
        if wanted is None:
            return self.recognise(sample)
        # A string is a path for fetch(). It is a candidate only if no loaded field matches.
        loaded = [name for name, value in sample.items() if not isinstance(value, str | None)]
        paths = [] if sample.get(wanted) is None else [wanted]
        return fields_named(wanted, loaded) or paths

    def _check_is_only_missing(self, sample: Sample, output: str, fields: list[str]) -> None:
        """Raises if the input is ambiguous, has not been fetched, or has been decoded already."""
        if len(fields) > 1:
            fix = "Choose one with field="
            if self.names:
                fix = f"Add the extension to {output!r} in fields="
            elif self.output == "image":
                fix += ", or all with fields=. Or first decode the others with field= and into="
            elif self.output == "video":
                fix += ", or all with fields="
            raise DataError(f"{label(sample)} has several {self.output}s, {fields}. {fix}.")
        has_payload = self.has_payload or has_table_payload(sample)
        if not has_payload or (fields and isinstance(sample[fields[0]], str)):
            raise ArgumentError(
                f"{needs_fetch(self.stage, sample)} If you name a field, name the one that holds "
                "the bytes, not the path."
            )
        if fields and isinstance(sample[fields[0]], list) and self.output == "image":
            raise ArgumentError(
                f"The {fields[0]} of {label(sample)} is a list. Decode it with field= and into=."
            )
        if not (fields or self.field or self.names):
            fields = [name for name, value in sample.items() if self._is_decoded(name, value)]
        if fields:
            raise ArgumentError(
                f"{self.stage} needs encoded bytes, but the {fields[0]} of {label(sample)} is "
                f"a {type(sample[fields[0]]).__name__} already. Remove the stage that decodes it "
                "earlier, such as wds.decode()."
            )

    def _is_decoded(self, name: str, value: Any) -> bool:
        if isinstance(value, torch.Tensor | np.ndarray):
            return name in ("image", self.output) or field_extension(name) in IMAGE_EXTENSIONS
        return isinstance(value, Image)

    def why_missing(self, sample: Sample) -> str:
        undecodable = undecodable_image(sample)
        if undecodable and not (self.field or self.names):
            return undecodable
        lacking = [name for name in self.names if not self._candidates(sample, name)]
        wanted = lacking[0] if lacking else self.field or self.takes
        return f"it has no encoded {wanted} among {field_names(sample)}"

    def check_supply(self, samples: Sequence[Sample], is_batch: bool) -> None:
        """Takes a batch or one sample. Raises if so many lack an image that the chain is wrong.

        It raises when the first 16 samples from a source have no image. It also raises when a whole
        batch has no image, and at least two of these signs are present:

        - The source has never supplied an image.
        - The batch has more than one sample.
        - All samples of the batch have a video.

        One sign is not enough, because in weeks of training bad data produces each by chance.
        """
        lacking = []
        has_image = not is_batch  # once true, only a source that has never supplied one can fail
        for sample in samples:
            if has_image and sample.get(SOURCE) in self._sources_with_images:
                continue
            if self.find(sample) is not None:
                self._sources_with_images.add(sample.get(SOURCE))
                has_image = True
            else:
                lacking.append(sample)
        for sample in lacking:
            source = sample.get(SOURCE)
            is_unproven = source not in self._sources_with_images
            if is_unproven:
                self._lacking[source] += 1
                if self._lacking[source] >= _SAMPLES_TO_GIVE_UP:
                    raise self._no_supply(sample)
            signs = [is_unproven, len(samples) > 1, all(map(_has_video, lacking))]
            if is_batch and len(lacking) == len(samples) and signs.count(True) > 1:
                raise self._no_supply(sample)

    def _no_supply(self, sample: Sample) -> ArgumentError:
        where = f" from source {sample[SOURCE]!r}" if SOURCE in sample else ""
        has_clip = self.takes == "image" and _has_video(sample)
        for_clips = " For clips, use decode_videos()." if has_clip else ""
        argument = "fields=" if self.names else "field="
        return ArgumentError(
            f"{self.stage} gets samples without an {self.takes}{where}, such as "
            f"{label(sample)}: {self.why_missing(sample)}. Check {argument}. "
            "If only some samples have images, decode those in a separate source before mix(), "
            f"or filter out the others before bucket().{for_clips}"
        )

    def check_names_are_free(
        self, sample: Sample, read: Collection[str], notes: Sequence[str]
    ) -> None:
        """Raises if the stage would overwrite a field.

        `read` are the encoded fields that the stage replaces. `notes` are the fields that it adds
        to describe its output, such as `crop_box`.
        """
        for name in self._outputs:
            # A string under an output's name is the path that fetch() loaded, and may be replaced.
            if name not in read and not isinstance(sample.get(name), str | None):
                raise self.would_overwrite(sample, name)
        for name in notes:
            if name in sample and not self._was_decoded(sample):
                raise self.would_overwrite(sample, name)

    def _was_decoded(self, sample: Sample) -> bool:
        """Whether an earlier stage decoded an image. If so, the notes on it may be overwritten."""
        main = {name: value for name, value in sample.items() if name not in self.further}
        return all(name in sample for name in GEOMETRY) or bool(decoded_tensors(main))

    def would_overwrite(self, sample: Sample, field: str) -> ArgumentError:
        return ArgumentError(
            f"{self.stage} would overwrite the {field} of {label(sample)}. Rename that field "
            "before it, with wds.rename(), or with map_samples() inside batches."
        )


def needs_fetch(stage: str, sample: Sample) -> str:
    return f"{stage} needs encoded bytes, and {label(sample)} has none. Put fetch() before it."


def decoded_tensors(sample: Sample) -> list[torch.Tensor]:
    """Returns the tensors that may be decoded images or clips, which arrays from files are not."""
    return [
        value
        for name, value in sample.items()
        if torch.is_tensor(value) and field_extension(name) not in ARRAY_EXTENSIONS
    ]


def _has_video(sample: Sample) -> bool:
    return bool(VIDEO.fields_in(sample))
