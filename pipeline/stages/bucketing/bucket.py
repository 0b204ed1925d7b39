"""The `bucket` stage."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from pipeline.core.arguments import check_int, check_optional_int, function_name, number
from pipeline.core.context import Context, Runner
from pipeline.core.declared import BATCHES, SAMPLES, Change, DeclaredStage, State, Traits
from pipeline.core.errors import ArgumentError
from pipeline.formats.sizes import SIZE_RULES
from pipeline.stages.bucketing.balancing import Balancing
from pipeline.stages.bucketing.borrowing import Borrowing
from pipeline.stages.bucketing.buckets import Buckets, Orientation
from pipeline.stages.bucketing.filling import Filling
from pipeline.stages.bucketing.holding import Options
from pipeline.stages.bucketing.measure import Grouping, Measure, SizeSource
from pipeline.stages.bucketing.rules import BatchSize, Rules
from pipeline.stages.bucketing.survey import Survey

_STALE_SURVEY = (
    "{} follows a survey that saw only the start of the weight schedule in {}. Shapes that come in "
    "later have too few turns or none. Make the survey again, from a mix of samples that keep "
    "their __source__. Or bucket each source and then mix, or split late without a survey."
)


class bucket(DeclaredStage):
    """Yields batches, as lists of samples that share `__bucket__`.

    It goes after `shuffle`. By default a bucket goes out when it is full. With `sync` or
    `temperature`, all ranks give the same shape at each step of an endless stream, without talking.
    `stats()` counts every sample that is dropped, borrowed or repeated.

    Args:
        buckets: A `Buckets`, or a list of sizes.
        batch_size: Samples in a batch on one rank: a number, a dict by the `by` key, or a function
            of the bucket.
        sync: A `Survey`, from which all ranks work out one schedule of buckets. A bucket that is
            short at its turn borrows samples of near shapes, or repeats where it may not.
        buffer: The most samples that it holds. By default 2,000, or 64 batches if that is more; a
            million for global batches without a survey.
        max_bytes: The most bytes that it holds.
        drop_last: Whether to drop samples rather than yield a short batch.
        global_batch_size: Takes the place of `batch_size` before `split_batches`, and counts over
            all ranks.
        size: Where a sample's size comes from: the name of an image, a clip or an array, or a
            function that returns (height, width) or (frames, height, width). By default a
            picture's header, and else `height` and `width` in the sample or its JSON.
        by: A field or a function. Only samples with the same value share a batch.
        min_side: Drops samples whose shorter side is less.
        max_crop: Drops samples that would lose more than this share of their area. No sample is
            borrowed into a larger crop either.
        min_share: Drops the buckets that have less than this share of the survey.
        survey: The `Survey` for `min_share` and `temperature`, if `sync` gives none.
        temperature: Balances the buckets, by skipping and repeating samples. 1 keeps their shares,
            and infinity makes them equal.
        merge_leftovers: With `Buckets.orientation()`, whether the last short batches are joined.
        skip_unsized: Whether a sample without a size is dropped, rather than an error.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> table = wp.Buckets.preset("pixart-256")
        >>> data = samples.compose(wp.shuffle(100), wp.bucket(table, 4, sync=wp.survey(samples)))
        >>> one, other = (wp.Loader(data, steps=5, rank=rank, world_size=2) for rank in (0, 1))
        >>> [batch[0]["__bucket__"] for batch in one] == [batch[0]["__bucket__"] for batch in other]
        True
    """

    kind = "bucket"

    def __init__(
        self,
        buckets: Buckets,
        batch_size: BatchSize | None = None,
        sync: Survey | None = None,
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
                "bucket() takes batch_size, which is per rank, or else global_batch_size before "
                "split_batches()"
            )
        self._is_synced, is_global = sync is not None, batch_size is None
        table = buckets if isinstance(buckets, Buckets) else Buckets(buckets)
        self.rules = rules = Rules(
            table,
            Measure(size, by, table._has_frames),
            _checked(global_batch_size if is_global else batch_size),
            check_optional_int("min_side", min_side),
            None if max_crop is None else number("max_crop", max_crop, 0, 1),
            None if min_share is None else number("min_share", min_share, 0, 1),
            sync if survey is None else survey,
            bool(skip_unsized),
        )
        if temperature is not None:
            temperature = number("temperature", temperature, 1e-3, math.inf)
        _check_survey(rules, needed=temperature is not None or min_share is not None)
        self.options = Options(
            check_optional_int("buffer", buffer) or _default_buffer(rules, is_global),
            check_int("max_bytes", max_bytes),
            bool(drop_last),
            bool(merge_leftovers),
            is_global,
            temperature,
        )
        self._check_combination()
        # Global batches are kept in step by `split_batches` instead.
        is_in_step = (self._is_synced or temperature is not None) and not is_global
        self.traits = Traits(
            takes=SAMPLES,
            yields=BATCHES,
            batch_size="global" if is_global else "per rank",
            keeps_in_step="a synchronised bucket()" if is_in_step else "",
            reorders=True,
            holds=True,
            is_surveyed=False,
        )

    def _check_combination(self) -> None:
        rules, options = self.rules, self.options
        if options.merge_leftovers and not isinstance(rules.buckets, Orientation):
            raise ArgumentError("merge_leftovers needs Buckets.orientation(): sizes cannot merge")
        if isinstance(rules.batch_size, int) and options.buffer < rules.batch_size:
            raise ArgumentError(
                f"buffer={options.buffer} cannot hold a batch of {rules.batch_size}"
            )
        if self._is_synced and options.is_global and options.temperature is None:
            raise ArgumentError(
                "A global batch has one shape on all ranks already. Leave sync= out."
            )

    def config(self) -> State:
        rules, options, size = self.rules, self.options, self.rules.batch_size
        return {
            "buckets": rules.buckets._identity(),
            "batch_size": repr(_named(size)),
            "sync": self._is_synced,
            "survey": rules.survey and rules.survey._identity(rules.buckets._has_frames),
            **({} if rules.survey is None else {"size_rules": SIZE_RULES}),
            "min_side": rules.min_side,
            "max_crop": rules.max_crop,
            "min_share": rules.min_share,
            "skip_unsized": rules.skip_unsized,
            "size": _named(rules.measure.size),
            "by": _named(rules.measure.by),
            "buffer": options.buffer,
            "max_bytes": options.max_bytes,
            "drop_last": options.drop_last,
            "merge_leftovers": options.merge_leftovers,
            "is_global": options.is_global,
            "temperature": str(options.temperature),  # JSON has no infinity
        }

    def on_change(self, then: State, now: State) -> Change:
        # The user cannot make a survey again under an older release's rules for sizes.
        is_ours = then.get("survey") and now["survey"] and then.get("size_rules") != SIZE_RULES
        rest = (now.get(name) == then[name] for name in then.keys() - {"survey", "size_rules"})
        return Change.UPGRADE if is_ours and all(rest) else Change.RESET

    def after_reset(self, state: State, delivered: int) -> State:
        """How far the weights have come. Only under a schedule have all ranks delivered alike."""
        if not (self.rules.survey and self.rules.survey._sources):
            return {}
        if "clocks" in state:
            return {"clocks": state["clocks"]}
        return {"delivered": delivered if "credits" in state else 0}

    def run(self, items: Any, context: Context) -> Runner:
        follows_survey = self._is_synced or self.options.temperature or self.rules.min_share
        mix = context.flow.scheduled_by
        if follows_survey and mix and not self.rules.follows_weights(context):
            warnings.warn(_STALE_SURVEY.format(context.name, mix), stacklevel=1)
        if self.options.temperature is not None:
            return Balancing(self.rules, self.options, context)
        return (Borrowing if self._is_synced else Filling)(self.rules, self.options, context)


def _named(argument: Any) -> Any:
    return function_name(argument) if callable(argument) else argument


def _checked(batch_size: Any) -> BatchSize:
    if isinstance(batch_size, Mapping):
        return {
            key: check_int(f"The batch size of {key!r}", size) for key, size in batch_size.items()
        }
    return batch_size if callable(batch_size) else check_int("batch_size", batch_size)


def _check_survey(rules: Rules, needed: bool) -> None:
    survey = rules.survey
    if survey is None and not needed:
        return
    if not isinstance(survey, Survey):
        what = (
            "min_share and temperature need survey=" if survey is None else "sync and survey take"
        )
        raise ArgumentError(f"{what} the result of wp.survey(samples), not {survey!r}")
    if survey._is_grouped != (rules.measure.by is not None):
        raise ArgumentError("survey() and bucket() must be given the same by=")
    _ = rules.surveyed  # raises now if the filters leave nothing


def _default_buffer(rules: Rules, is_global: bool) -> int:
    """Room for every bucket of a usual table to fill. Addresses are cheap, so they get more."""
    given = rules.batch_size
    if rules.survey is not None:
        sizes = [rules.batch_size_of(lane) for lane in rules.surveyed]
    elif callable(given):
        sizes = [given(size) for size in rules.buckets.sizes]
    else:
        sizes = [*given.values()] if isinstance(given, Mapping) else [given]
    usual = max(2000, max(sizes, default=0) * max(64, 2 * len(sizes)))
    return max(usual, 1_000_000) if is_global and rules.survey is None else usual
