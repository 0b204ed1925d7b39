"""Telling a few samples that lack their image from a chain that brings none."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pipeline.core.errors import ArgumentError
from pipeline.core.sample import SOURCE, Sample, label
from pipeline.formats.kinds import has_video
from pipeline.stages.decoding.inputs import Inputs

_ENOUGH_TO_TELL = 16  # samples from a source that has never given an image


class MissingImages:
    """One sign is never enough: in weeks of training, bad data shows each of them by chance."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._have_images: set[Any] = set()
        self._lacking: Counter[Any] = Counter()

    def check(self, samples: Sequence[Sample], found: Sequence[bool], is_batch: bool) -> None:
        """Raise if the chain is to blame. `found` says which of the samples have their image."""
        lacking = []
        for sample, has_image in zip(samples, found, strict=True):
            if has_image:
                self._have_images.add(sample.get(SOURCE))
            else:
                lacking.append(sample)
        for sample in lacking:
            source = sample.get(SOURCE)
            is_unproven = source not in self._have_images
            self._lacking[source] += is_unproven
            signs = is_unproven + (len(samples) > 1) + all(map(has_video, lacking))
            is_all_of_a_batch = is_batch and len(lacking) == len(samples)
            if (is_all_of_a_batch and signs > 1) or (
                is_unproven and self._lacking[source] >= _ENOUGH_TO_TELL
            ):
                raise self._error(sample)

    def _error(self, sample: Sample) -> ArgumentError:
        inputs = self._inputs
        where = f" from source {sample[SOURCE]!r}" if SOURCE in sample else ""
        has_clip = inputs.takes == "image" and has_video(sample)
        return ArgumentError(
            f"{inputs.stage} gets samples without an {inputs.takes}{where}, such as "
            f"{label(sample)}: {inputs.lack_in(sample)}. Check field{'s' * bool(inputs.names)}=. "
            "If only some of the data is images, decode those in a source of their own before "
            "mix(), or filter the rest out before bucket()."
            + " For clips, use decode_videos()."
            * has_clip
        )
