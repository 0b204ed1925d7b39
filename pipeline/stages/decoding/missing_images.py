"""Distinguishes a few samples that lack their image from a chain that supplies no images."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import SOURCE, Sample, field_extension, label
from pipeline.media.kinds import VIDEO_EXTENSIONS
from pipeline.stages.decoding.inputs import Inputs

_SAMPLES_TO_GIVE_UP = 16  # from a source that has never supplied an image


class MissingImages:
    """Raises if so many samples lack an image that the chain must be wrong.

    It raises when the first 16 samples from a source have no image. It also raises when a whole
    batch has no image, and at least two of these signs are present:

    - The source has never supplied an image.
    - The batch has more than one sample.
    - All samples of the batch have a video.

    One sign is not enough, because in weeks of training bad data produces each of them by chance.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._have_images: set[Any] = set()
        self._lacking: Counter[Any] = Counter()

    def check(self, samples: Sequence[Sample], found: Sequence[bool], is_batch: bool) -> None:
        """Checks one sample or batch. `found` says which of the samples have their image."""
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
            signs = is_unproven + (len(samples) > 1) + all(map(_has_video, lacking))
            is_all_of_a_batch = is_batch and len(lacking) == len(samples)
            if (is_all_of_a_batch and signs > 1) or (
                is_unproven and self._lacking[source] >= _SAMPLES_TO_GIVE_UP
            ):
                raise self._error(sample)

    def _error(self, sample: Sample) -> ArgumentError:
        inputs = self._inputs
        where = f" from source {sample[SOURCE]!r}" if SOURCE in sample else ""
        has_clip = inputs.takes == "image" and _has_video(sample)
        for_clips = " For clips, use decode_videos()." if has_clip else ""
        argument = "fields=" if inputs.names else "field="
        return ArgumentError(
            f"{inputs.stage} gets samples without an {inputs.takes}{where}, such as "
            f"{label(sample)}: {inputs.why_missing(sample)}. Check {argument}. "
            "If only some samples have images, decode those in a separate source before mix(), "
            f"or filter out the others before bucket().{for_clips}"
        )


def _has_video(sample: Sample) -> bool:
    return any(field_extension(name) in VIDEO_EXTENSIONS for name in sample)
