"""Which of a sample's fields a decoding stage reads, and whether it may write its own."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image

from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.sample import Sample, field_names, has_table_payload, label
from pipeline.formats.kinds import (
    ARRAY_EXTENSIONS,
    IMAGE_EXTENSIONS,
    field_extension,
    fields_named,
    undecodable_image,
)

GEOMETRY = ("original_size", "crop_top_left", "crop_box")


@dataclass(frozen=True)
class Inputs:
    stage: str
    output: str  # the field that it fills, unless `names` are given
    takes: str  # what messages call its input
    recognise: Callable[[Sample], list[str]]  # finds the input, where no argument names it
    field: str | None = None
    names: Sequence[str] = ()  # of `fields=`

    @property
    def outputs(self) -> Sequence[str]:
        return self.names or (self.output,)

    def candidates(self, sample: Sample, output: str) -> list[str]:
        if self.names:
            # Text is the path that fetch() has followed. It counts only if nothing else does.
            loaded = [name for name, value in sample.items() if not isinstance(value, str | None)]
            return fields_named(output, loaded) or [output] * (sample.get(output) is not None)
        if self.field is None:
            return self.recognise(sample)
        return [self.field] * (self.field in sample)

    def find(self, sample: Sample, has_payload: bool) -> dict[str, str] | None:
        """The encoded field behind each output. None if the sample lacks one."""
        found = {}
        for output in self.outputs:
            if (field := self._find(sample, output, has_payload)) is None:
                return None
            found[output] = field
        return found

    def _find(self, sample: Sample, output: str, has_payload: bool) -> str | None:
        found = self.candidates(sample, output)
        if len(found) > 1:
            fix = "Choose one with field=" + ", or all with fields=" * (self.output == "image")
            fix = f"Give {output!r} its extension in fields=" if self.names else fix
            raise DataError(f"{label(sample)} has several {self.output}s, {found}. {fix}.")
        if found and isinstance(sample[found[0]], bytes):
            return found[0]
        has_payload = has_payload or has_table_payload(sample)
        if not has_payload or (found and isinstance(sample[found[0]], str)):
            raise ArgumentError(
                f"{self.stage} needs encoded bytes, and {label(sample)} has none. Put fetch() "
                "before it, and name the field that fetch() fills, or none."
            )
        if early := found or ([] if self.field or self.names else self._decoded_fields(sample)):
            raise ArgumentError(
                f"{self.stage} needs encoded bytes, but the {early[0]} of {label(sample)} is "
                f"a {type(sample[early[0]]).__name__} already. Remove the stage that decodes it "
                "earlier, such as wds.decode()."
            )
        return None

    def _decoded_fields(self, sample: Sample) -> list[str]:
        return [
            name
            for name, value in sample.items()
            if isinstance(value, Image)
            or (
                isinstance(value, (torch.Tensor, np.ndarray))
                and (name in ("image", self.output) or field_extension(name) in IMAGE_EXTENSIONS)
            )
        ]

    def lack_in(self, sample: Sample) -> str:
        if not (self.field or self.names) and (why := undecodable_image(sample)):
            return why
        lacking = (name for name in self.names if not self.candidates(sample, name))
        wanted = next(lacking, self.field or self.takes)
        return f"it has no encoded {wanted} among {field_names(sample)}"

    def check_names_are_free(
        self, sample: Sample, read: Collection[str], notes: Sequence[str]
    ) -> None:
        """`notes` are the fields that the stage adds to describe its output."""
        # Text there is the path that fetch() has followed, and the picture takes its place.
        taken = [
            name
            for name in self.outputs
            if name not in read and not isinstance(sample.get(name), str | None)
        ]
        if (noted := [name for name in notes if name in sample]) and not _was_decoded(sample):
            taken += noted
        if taken:
            raise ArgumentError(
                f"{self.stage} would overwrite the {taken[0]} of {label(sample)}. Rename that "
                "field before it, with wds.rename(), or with map_samples() inside batches."
            )


def _was_decoded(sample: Sample) -> bool:
    """Then its notes describe an earlier output, and may go on to describe the next."""
    return all(name in sample for name in GEOMETRY) or any(
        torch.is_tensor(value) and field_extension(name) not in ARRAY_EXTENSIONS
        for name, value in sample.items()
    )
