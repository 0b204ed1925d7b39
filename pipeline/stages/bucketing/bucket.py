"""The `bucket` stage."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pipeline.base.arguments import check_int, check_optional_int, function_name, number
from pipeline.base.errors import ArgumentError
from pipeline.chain.declarations import Change, Decisions, State
from pipeline.chain.links import Link
from pipeline.chain.traits import BATCHER_TRAITS
from pipeline.media.description import SIZE_RULES
from pipeline.runtime.context import Context, Runner
from pipeline.stages.bucketing.measure import Grouping, Measure, SizeSource
from pipeline.stages.bucketing.modes.balanced import Balanced
from pipeline.stages.bucketing.modes.synced import Synced
from pipeline.stages.bucketing.modes.when_full import WhenFull
from pipeline.stages.bucketing.preparing import check_ranks_survey_alike, prepare, with_own_survey
from pipeline.stages.bucketing.rules import BatchSize, Rules
from pipeline.stages.bucketing.survey.result import SizeCounts, Survey, counts_of
from pipeline.stages.bucketing.survey.surveying import SURVEY_RULES
from pipeline.stages.bucketing.tables.buckets import Buckets, table_of
from pipeline.stages.builtin_stage import BuiltinStage

_STALE_SURVEY = (
    "{} follows a survey that saw only the start of the weight schedule in {}, so shapes that "
    "appear later would be dropped. Use sync=True on a mix of samples that keep their __source__. "
    "Or bucket each source and then mix, or split late without a survey."
)
_RULES = {"size_rules": SIZE_RULES, "survey_rules": SURVEY_RULES}


class bucket(BuiltinStage):
    """Groups samples by shape, and yields batches as lists of samples that share `__bucket__`.

    Put it after `shuffle`. By default it yields a batch as soon as a bucket is full. With `sync` or
    `temperature`, all ranks yield the same shape at each step of an endless stream, without
    communicating. `stats()` counts every sample that is dropped, borrowed or repeated. See
    docs/choosing.md#four-ways-to-form-buckets for a comparison of these modes.

    Args:
        buckets: A `Buckets`, or a list of sizes.
        batch_size: The number of samples in a batch on one rank. It may also be a function of the
            bucket, or a dict of `{bucket: batch size}`. With `by`, the dict's keys are the values
            of `by` instead.
        sync: True surveys the chain before this stage, and every rank then computes the same
            schedule of buckets. You may also pass a `Survey`. If the scheduled bucket has too few
            samples, it borrows samples of similar shapes, or else repeats samples.
        buffer: The maximum number of samples to hold. The default is 2,000, or 64 batches if that
            is more. With a survey or a `batch_size` function, it is also at least two batches for
            each bucket. With `global_batch_size` and no survey, it is a million. `sync` may keep
            one more batch for each bucket, to repeat from.
        max_bytes: The maximum number of bytes to hold.
        drop_last: Whether to drop samples rather than yield a short batch. A global batch is never
            short: without this, the last ones borrow and repeat samples.
        global_batch_size: The number of samples in a batch over all ranks. Use it instead of
            `batch_size` before `split_batches`.
        size: Where a sample's size comes from: the name of an image, clip or array field, or a
            function that returns (height, width) or (frames, height, width). The default is the
            header of the image or clip, or `height` and `width` in the sample or its JSON. See
            docs/bucketing.md#where-sizes-come-from for the order.
        by: A field name, or a function of the sample. Only samples with equal values share a batch.
        min_side: Drops samples whose shorter side has fewer pixels than this.
        max_crop: Drops samples that would lose more than this share of their area to cropping.
            It is also the most that a borrowed sample may lose, which is otherwise 0.3.
        min_share: Drops the samples of buckets that have less than this share of the survey.
        survey: The `Survey` for `min_share` and `temperature`. The default is the one in `sync`,
            or else one that the stage makes by itself.
        temperature: Balances the buckets by skipping and repeating samples. 1 keeps their natural
            shares, and infinity makes all buckets equally frequent.
        merge_leftovers: With `Buckets.orientation()`, whether to merge the short batches at the end
            of a finite stream. A merged batch has the bucket `"mixed"`.
        skip_unsized: Whether to drop a sample that has no size, rather than raise an error.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> table = wp.Buckets.preset("pixart-256")
        >>> data = samples.compose(wp.shuffle(100), wp.bucket(table, 4, sync=True))
        >>> one, other = (wp.Loader(data, steps=5, rank=rank, world_size=2) for rank in (0, 1))
        >>> [batch[0]["__bucket__"] for batch in one] == [batch[0]["__bucket__"] for batch in other]
        True
    """

    kind = "bucket"

    def __init__(
        self,
        buckets: Buckets,
        batch_size: BatchSize | None = None,
        sync: Survey | bool | None = None,
        buffer: int | None = None,
        max_bytes: int = 2 << 30,
        drop_last: bool = False,
        *,
        global_batch_size: BatchSize | None = None,
        size: SizeSource = None,
        by: Grouping = None,
        min_side: int | None = None,
        max_crop: float | None = None,
        min_share: float | None = None,
        survey: Survey | None = None,
        temperature: float | None = None,
        merge_leftovers: bool = False,
        skip_unsized: bool = False,
    ) -> None:
        super().__init__()
        if (batch_size is None) == (global_batch_size is None):
            raise ArgumentError(
                "bucket() needs exactly one of batch_size, which is per rank, and "
                "global_batch_size, which is for use before split_batches()"
            )
        if survey is None and not isinstance(sync, bool):
            survey = sync
        if temperature is not None:
            temperature = number("temperature", temperature, 1e-3, math.inf)
        is_global = batch_size is None
        self.rules = rules = Rules(
            table=table_of(buckets),
            measure=Measure(size, by),
            batch_size=_checked_batch_size(global_batch_size if is_global else batch_size),
            is_global=is_global,
            is_synced=sync is not None and sync is not False,
            temperature=temperature,
            survey=_checked_survey(survey, by),
            min_side=check_optional_int("min_side", min_side),
            max_crop=None if max_crop is None else number("max_crop", max_crop, 0, 1),
            min_share=None if min_share is None else number("min_share", min_share, 0, 1),
            skip_unsized=bool(skip_unsized),
            given_buffer=check_optional_int("buffer", buffer),
            max_bytes=check_int("max_bytes", max_bytes),
            drop_last=bool(drop_last),
            merge_leftovers=bool(merge_leftovers),
        )
        _check_combination(rules)
        # With global batches, it is `split_batches` that keeps the ranks in step.
        is_in_step = rules.has_schedule and not is_global
        self.traits = replace(
            BATCHER_TRAITS,
            batch_size="global" if is_global else "per rank",
            keeps_in_step="a synchronised bucket()" if is_in_step else "",
            needs_only_headers=rules.measure.needs_only_headers,
        )

    def config(self) -> State:
        rules = self.rules
        return {
            "buckets": repr(rules.table),
            "batch_size": repr(_named(rules.batch_size)),
            "sync": rules.is_synced,
            "survey": rules.survey.identity(rules.table.has_frames) if rules.survey else None,
            **({} if rules.survey is None else _RULES),
            "min_side": rules.min_side,
            "max_crop": rules.max_crop,
            "min_share": rules.min_share,
            "skip_unsized": rules.skip_unsized,
            "size": _named(rules.measure.size),
            "by": _named(rules.measure.by),
            "buffer": rules.buffer,
            "max_bytes": rules.max_bytes,
            "drop_last": rules.drop_last,
            "merge_leftovers": rules.merge_leftovers,
            "is_global": rules.is_global,
            "temperature": str(rules.temperature),  # JSON has no infinity
        }

    def settings(self) -> dict[str, Any]:
        arguments = {"size": self.rules.measure.size, "by": self.rules.measure.by}
        return {name: value for name, value in arguments.items() if callable(value)}

    def on_change(self, then: State, now: State) -> Change:
        # A release with different rules may survey the same data differently, which also changes
        # the default buffer. The user cannot undo that, so it counts as an upgrade.
        if not (then.get("survey") and now["survey"]) or _RULES.items() <= then.items():
            return Change.RESET
        ignored = {"survey", *_RULES}
        if not self.rules.given_buffer:
            ignored.add("buffer")
        is_same = all(now.get(name) == then[name] for name in then.keys() - ignored)
        return Change.UPGRADE if is_same else Change.RESET

    def after_reset(self, state: State, delivered: int) -> State:
        """Keeps the position in a mix's weight schedule, so that `ExpectedShares` can continue.

        Without saved clocks, the number of delivered samples serves instead. That number is the
        same on all ranks only if the old stage followed a schedule, which saves `credits`.
        """
        survey = self.rules.survey
        if not self.rules.needs_survey or (survey and not survey.sources):
            return {}
        if "clocks" in state:
            return {"clocks": state["clocks"]}
        return {"delivered": delivered if "credits" in state else 0}

    def decide(self, link: Link, decisions: Decisions) -> None:
        if self.rules.needs_survey:
            prepare(link, self.rules, decisions)

    def run(self, items: Any, context: Context) -> Runner:
        rules = self.rules
        if rules.needs_survey and rules.survey is None:
            if context.position.world_size > 1:
                check_ranks_survey_alike(context.link)
            if not context.decided:
                return _Unsurveyed(context)
            rules = with_own_survey(rules, context.decided)
        mix = context.flow.scheduled_by
        shapes_matter = rules.only_bucket is None or rules.measure.by is not None
        if rules.needs_survey and mix and shapes_matter and not rules.follows_weights(context):
            raise ArgumentError(_STALE_SURVEY.format(context.name, mix))
        if rules.temperature is not None:
            return Balanced(rules, context)
        return Synced(rules, context) if rules.is_synced else WhenFull(rules, context)


class _Unsurveyed(Runner):
    """Runs when the chain is only being checked, or when the stage was called by hand."""

    def __iter__(self) -> Iterator[Any]:
        raise ArgumentError(
            "bucket() can survey by itself only as a stage of a wds.DataPipeline. Put it in one, "
            "or pass it the result of wp.survey()."
        )


def _named(argument: Any) -> Any:
    return function_name(argument) if callable(argument) else argument


def _checked_batch_size(batch_size: Any) -> BatchSize:
    if isinstance(batch_size, Mapping):
        return {
            key: check_int(f"The batch size of {key!r}", size) for key, size in batch_size.items()
        }
    return batch_size if callable(batch_size) else check_int("batch_size", batch_size)


def _checked_survey(survey: Any, by: Grouping) -> SizeCounts | None:
    if survey is None:
        return None
    if not isinstance(survey, Survey):
        raise ArgumentError(
            f"sync takes True, and sync and survey take the result of wp.survey(), not {survey!r}"
        )
    if counts_of(survey).is_grouped != (by is not None):
        raise ArgumentError("survey() and bucket() must be given the same by=")
    return counts_of(survey)


def _check_combination(rules: Rules) -> None:
    if rules.survey:
        _ = rules.surveyed  # fail early if the filters leave no bucket
    buffer = rules.buffer  # or if a bucket has no batch size
    if rules.merge_leftovers and not rules.table.is_orientation:
        raise ArgumentError(
            "merge_leftovers needs Buckets.orientation(), because buckets of different sizes "
            "cannot share a batch"
        )
    if isinstance(rules.batch_size, int) and buffer < rules.batch_size:
        raise ArgumentError(f"buffer={buffer} cannot hold a batch of {rules.batch_size}")
    if rules.is_synced and rules.is_global and rules.temperature is None:
        raise ArgumentError(
            "With global_batch_size, all ranks already get the same shape. Remove sync=."
        )
