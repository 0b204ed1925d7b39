"""Finds the fields that a decoding stage reads, and checks that it overwrites no others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image

from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.sample import Sample, field_names, has_table_payload, label
from pipeline.media.file_types import undecodable_image
from pipeline.media.kinds import (
    ARRAY_EXTENSIONS,
    IMAGE_EXTENSIONS,
    field_extension,
    fields_named,
)

GEOMETRY = ("original_size", "crop_top_left", "crop_box")


@dataclass(frozen=True)
class Inputs:
    stage: str  # the stage's name in messages
    output: str  # the field that the stage writes, unless `names` are given
    takes: str  # what messages call the stage's input
    recognise: Callable[[Sample], list[str]]  # finds the input if no argument names it
    field: str | None = None
    names: Sequence[str] = ()  # the keys of `fields=`

    @property
    def outputs(self) -> Sequence[str]:
        return self.names or (self.output,)

    def candidates(self, sample: Sample, output: str) -> list[str]:
        if self.names:
            # A string is a path for fetch(). It is a candidate only if no loaded field matches.
            loaded = [name for name, value in sample.items() if not isinstance(value, str | None)]
            return fields_named(output, loaded) or [output] * (sample.get(output) is not None)
        if self.field is None:
            return self.recognise(sample)
        return [self.field] * (self.field in sample)

    def find(self, sample: Sample, has_payload: bool) -> dict[str, str] | None:
        """Maps each output to its encoded field. Returns None if the sample lacks one of them."""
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
            fix = f"Add the extension to {output!r} in fields=" if self.names else fix
            raise DataError(f"{label(sample)} has several {self.output}s, {found}. {fix}.")
        if found and isinstance(sample[found[0]], bytes):
            return found[0]
        has_payload = has_payload or has_table_payload(sample)
        if not has_payload or (found and isinstance(sample[found[0]], str)):
            raise ArgumentError(
                f"{self.stage} needs encoded bytes, and {label(sample)} has none. Put fetch() "
                "before it. If you name a field, name the one that holds the bytes, not the path."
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

    def why_missing(self, sample: Sample) -> str:
        if not (self.field or self.names) and (why := undecodable_image(sample)):
            return why
        lacking = (name for name in self.names if not self.candidates(sample, name))
        wanted = next(lacking, self.field or self.takes)
        return f"it has no encoded {wanted} among {field_names(sample)}"

    def check_names_are_free(
        self, sample: Sample, read: Collection[str], notes: Sequence[str]
    ) -> None:
        """Raises if the stage would overwrite a field.

        `read` are the encoded fields that the stage replaces. `notes` are the fields that it adds
        to describe its output, such as `crop_box`.
        """
        # A string under an output's name is the path that fetch() loaded, and may be replaced.
        taken = [
            name
            for name in self.outputs
            if name not in read and not isinstance(sample.get(name), str | None)
        ]
        if (noted := [name for name in notes if name in sample]) and not _was_decoded(sample):
            taken += noted
        if taken:
            raise self.would_overwrite(sample, taken[0])

    def would_overwrite(self, sample: Sample, field: str) -> ArgumentError:
        return ArgumentError(
            f"{self.stage} would overwrite the {field} of {label(sample)}. Rename that field "
            "before it, with wds.rename(), or with map_samples() inside batches."
        )


def decoded_tensors(sample: Sample) -> list[torch.Tensor]:
    """Returns the tensors that may be decoded images or clips, which arrays from files are not."""
    return [
        value
        for name, value in sample.items()
        if torch.is_tensor(value) and field_extension(name) not in ARRAY_EXTENSIONS
    ]


def _was_decoded(sample: Sample) -> bool:
    """Whether an earlier stage decoded an image. If so, the notes on it may be overwritten."""
    return all(name in sample for name in GEOMETRY) or bool(decoded_tensors(sample))
