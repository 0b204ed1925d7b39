"""Finds samples for a rare bucket anywhere in the data, without using up the reader's stream."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from pipeline.base.sample import Sample
from pipeline.chain.links import all_links
from pipeline.interop.linking import link_up
from pipeline.runtime.context import Context
from pipeline.runtime.stream import open_chain
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.bucketing.survey.surveying import (
    SAMPLES,
    closable,
    evenly,
    in_short_runs,
    probed,
)

_LONGEST_LOOK = 32 * SAMPLES
_AFTER_THE_FIRST = 64  # samples to look at for more of the lane


class Spares:
    """Looks through the data as a survey does. The result for a lane is always the same."""

    def __init__(self, rules: Rules, context: Context) -> None:
        self._rules, self._context = rules, context
        self._earlier = list(context.link.earlier)
        self._looked_at = 0
        self._found: dict[BucketKey, list[tuple[int, Any]]] = {}  # (place in the survey, address)

    @property
    def _can_be_read(self) -> bool:
        """Whether the earlier stages can yield a sample again, given its address."""
        traits = [link.traits for link in all_links(self._earlier)]
        has_obstacle = any(own.why_not_resumable or own.why_not_restorable for own in traits)
        return not (has_obstacle or self._context.flow.batch_size)

    def samples_for(self, lane: BucketKey) -> list[Sample]:
        if not self._can_be_read:
            return []
        if not self._has_enough(lane):
            self._look_for(lane)
        found = self._found.get(lane, [])
        addresses = [address for place, address in found if place < found[0][0] + _AFTER_THE_FIRST]
        environment = replace(self._context.environment, saved={}, is_tracked=False)
        restored = open_chain(self._earlier, environment).restore_samples(addresses)
        return [sample for sample in restored if sample]

    def _has_enough(self, lane: BucketKey) -> bool:
        found = self._found.get(lane)
        return bool(found and self._looked_at >= found[0][0] + _AFTER_THE_FIRST)

    def _look_for(self, wanted: BucketKey) -> None:
        """Starts from the beginning, and notes all lanes, so that the next may need no look."""
        rules, has_frames = self._rules, self._rules.buckets._has_frames
        links = link_up([link.stage for link in self._earlier], self._context.link.source)
        stream = probed(evenly(links), rules.measure, in_short_runs(SAMPLES))
        self._found, self._looked_at = defaultdict(list), 0
        with closing(closable(stream)) as samples:
            for finding in rules.measure.look_at_each(islice(samples, _LONGEST_LOOK)):
                size = finding.full_size if has_frames else finding.size
                for lane, _ in rules.lanes_of(finding.group, size):
                    if isinstance(lane, BucketKey) and lane in rules.surveyed and finding.address:
                        self._note(lane, finding.address)
                self._looked_at += 1
                if self._has_enough(wanted):
                    return

    def _note(self, lane: BucketKey, address: Any) -> None:
        if len(self._found[lane]) < self._rules.batch_size_of(lane):
            self._found[lane].append((self._looked_at, address))
