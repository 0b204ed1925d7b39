"""The `decode_tensors` stage."""

from typing import Any

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample, has_table_payload
from pipeline.chain.traits import CONVERTER_TRAITS
from pipeline.media.arrays.fields import tensors_in
from pipeline.media.kinds import is_array
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.decoding.inputs import needs_fetch
from pipeline.stages.per_sample import Converter


class decode_tensors(BuiltinStage):
    """Loads each `npy`, `npz`, `safetensors`, `pt` and `pth` member as tensors.

    The field keeps its name. It then holds a tensor, or a dict of tensors if the file names them.
    A `pt` or `pth` file may hold only tensors and plain values, and needs torch 2.6 or later.

    A broken sample is dropped. Inside a batch, a stand-in replaces it and has `__filler__` set.
    See docs/decoding.md#tensors and docs/decoding.md#broken-samples.

    Example:
        >>> latents = wds.DataPipeline(wp.shards("latents/"), wp.split(), wp.read_tars())
        >>> batches = latents.compose(wp.bucket(wp.Buckets.exact(), 2, size="latent.npy"))
        >>> batch = next(iter(batches.compose(wp.decode_tensors(), wp.collate())))
        >>> batch["latent.npy"].shape == (2, 4, *batch["__bucket__"])
        True
    """

    kind = "decode_tensors"
    traits = CONVERTER_TRAITS

    def run(self, items: Any, context: Context) -> Runner:
        return _TensorDecoder(context)


class _TensorDecoder(Converter):
    def convert(self, sample: Sample) -> Sample:
        arrays = {n: v for n, v in sample.items() if is_array(n) and not isinstance(v, str | None)}
        if not (arrays or self.context.flow.has_payload or has_table_payload(sample)):
            raise ArgumentError(needs_fetch("decode_tensors()", sample))
        return sample | {n: tensors_in(n, v) for n, v in arrays.items() if isinstance(v, bytes)}
