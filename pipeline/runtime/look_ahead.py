"""Lets a mix announce its next draws, so that its sources' reading stages can read ahead."""

import math
from abc import abstractmethod

from pipeline.runtime.context import Runner, Stream


class Expecting(Runner):
    """A runner that can read ahead in the background. Reading ahead never changes its output."""

    num_yielded = 0
    # (draws, items yielded), as of the first `expect_draws` after the mix's first draw.
    _baseline: tuple[int, int] | None = None

    @abstractmethod
    def expect(self, items: int, room: int) -> int:
        """Starts to read the next `items` items, within about `room` bytes. Returns bytes used."""

    def expect_draws(self, coming: int, drawn: int, room: int) -> int:
        """Like `expect`, but for `coming` draws by the mix, which has made `drawn` so far.

        With a filter or a batching stage in between, one draw takes several of this stage's items.
        The ratio is estimated from earlier draws. The first draw is left out of the estimate,
        because it also fills the buffers.
        """
        if drawn and self._baseline is None:
            self._baseline = drawn, self.num_yielded
        per_draw = 1.0
        if self._baseline is not None:
            draws_then, items_then = self._baseline
            if drawn > draws_then:
                per_draw = (self.num_yielded - items_then) / (drawn - draws_then)
        return self.expect(max(1, math.ceil(coming * per_draw)), room)


def last_expecting(stream: Stream | None) -> Expecting | None:
    """Returns the nearest Expecting runner at or before `stream`, if there is one."""
    while stream is not None:
        if isinstance(stream.runner, Expecting):
            return stream.runner
        stream = stream.context.upstream
    return None
