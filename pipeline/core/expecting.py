"""Telling the readers of a mix's sources which items are about to be drawn."""

import math
from abc import abstractmethod

from pipeline.core.context import Runner
from pipeline.core.stream import Stream


class Expecting(Runner):
    """A runner that can read in the background. That never changes what it yields."""

    num_yielded = 0
    _first_told: tuple[int, int] | None = None  # the draws and the items until then

    @abstractmethod
    def expect(self, items: int, room: int) -> int:
        """Start on its next items, within about `room` bytes. Returns the bytes that they take."""

    def expect_draws(self, coming: int, drawn: int, room: int) -> int:
        """The same for items of a later stage, which has yielded `drawn` so far.

        A filter or a batch in between takes several of ours for one. The first draw does not tell
        how many, since it also fills the buffers.
        """
        if drawn and self._first_told is None:
            self._first_told = drawn, self.num_yielded
        draws, items = self._first_told or (drawn, 0)
        per_draw = (self.num_yielded - items) / (drawn - draws) if drawn > draws else 1
        return self.expect(max(1, math.ceil(coming * per_draw)), room)


def last_expecting(stream: Stream | None) -> Expecting | None:
    while stream is not None and not isinstance(stream.runner, Expecting):
        stream = stream.context.upstream
    return stream.runner if stream and isinstance(stream.runner, Expecting) else None
