"""A folder that several ranks fill with outputs, without talking. It is marked until it is whole.

A rank marks the folder before it changes anything, and looks at everything when it has done so. The
mark goes only when every output is up to date, and then no rank has anything left to change.
"""

from collections.abc import Callable, Sequence

from pipeline.base.errors import ArgumentError
from pipeline.base.threads import concurrently
from pipeline.chain.position import Share
from pipeline.formats.indexes.index import looks_like_tar
from pipeline.formats.indexes.sidecar import SUFFIX
from pipeline.storage.access import exists
from pipeline.storage.folders import names_under
from pipeline.storage.options import Storage
from pipeline.storage.unfinished import MARKER, RECEIPT_SUFFIX, mark_finished, mark_unfinished
from pipeline.writing.file_formats import TAR, format_of
from pipeline.writing.index_writer import IndexWriter, Listed
from pipeline.writing.indexing import IndexOptions, Summary, read_sidecar
from pipeline.writing.origin import CONTENT, INPUT, Origin
from pipeline.writing.output import Output

_CHECKED_TOGETHER = 256  # so that the summaries of all shards are never in memory at once
# On a node's own copy of the input all times differ, and one rank cannot read all of it. If it has
# seen this many copies and no change, it leaves the others' checksums to them.
_COPIES_TO_TRUST = 16


class OutputFolder:
    """`names` are the outputs of all ranks, and `origin_of` takes the number of one."""

    def __init__(
        self,
        folder: str,
        storage: Storage,
        names: Sequence[str],
        origin_of: Callable[[int], Origin],
        share: Share,
    ) -> None:
        self._folder = folder
        self._storage = storage
        self._names = names
        self._origin_of = origin_of
        self._format = format_of(names[0])
        self.own = share.of(len(names))
        listed = [Listed(name, name + SUFFIX if self._format is TAR else None) for name in names]
        self.index = IndexWriter(folder, storage, listed, share)
        self.present = set(names_under(folder, storage))  # when this rank started
        self._is_marked = MARKER in self.present
        self._indexing = self._earlier_index_options()
        self._has_changed_input = False  # in this rank's share
        self._copies: set[int] = set()  # of the others' inputs, those with only their times changed
        self.conflict = ""  # why `finish` found another rank's output stale

    def _earlier_index_options(self) -> IndexOptions:
        """If the user has run `index` here with options, new sidecars must be like the others."""
        for name in self._names:
            if name + SUFFIX in self.present:
                sidecar = read_sidecar(self.index.at(name + SUFFIX))
                if sidecar is not None:
                    return IndexOptions.of(sidecar)
        return IndexOptions()

    def output(self, name: str) -> Output:
        return Output(self.index.at(name), self._indexing)

    def output_of(self, number: int) -> Output:
        return self.output(self._names[number])

    def other_shards(self) -> list[str]:
        """Returns the names that would pass for a part of this dataset, but are not."""
        others = self.present.difference(self._names)
        extension = self._format.extension
        return sorted(name for name in others if looks_like_tar(name) or name.endswith(extension))

    def check_has_no_other_shards(self, apart_from: Sequence[str]) -> None:
        others = sorted(set(self.other_shards()).difference(apart_from))
        if others:
            raise ArgumentError(
                f"{self.index.at(others[0]).name} belongs to a different dataset, or to input that "
                f"is no longer read, since this run's files have names such as {self._names[0]}. "
                f"Choose another folder, or move the {len(others):,} such file(s) away."
            )

    def check_may_replace(self, to_delete: Sequence[str] = ()) -> None:
        """Lets all ranks raise before any has begun. It reads little more than the listing."""
        for name in self._names:
            if name + RECEIPT_SUFFIX not in self.present:
                if name in self.present or name + SUFFIX in self.present:
                    self.output(name).check_is_ours()
            elif name not in self.present:
                self.output(name).read_receipt()
        shards = [self.index.at(name) for name in (*self._names, *to_delete)]
        self.index.check_may_replace(shards, "Choose another folder")

    def unfinished(self) -> dict[int, str]:
        """Returns the outputs that this rank has to write, and for the stale ones what changed."""
        found = {}
        for start in range(0, len(self.own), _CHECKED_TOGETHER):
            numbers = self.own[start : start + _CHECKED_TOGETHER]
            for number, state in zip(numbers, concurrently(self._state_of, numbers), strict=True):
                if isinstance(state, Summary):
                    self.index.add(number, state)
                else:
                    found[number] = state
        return found

    def _state_of(self, number: int) -> Summary | str:
        name = self._names[number]
        output = self.output(name)
        receipt = output.own_receipt() if name in self.present else None
        if receipt is None:
            return ""
        origin = self._origin_of(number)
        # The packed files may be the only copy of the very images that are being encoded.
        if "version" in origin.settings and "version" not in receipt.provenance.origin["settings"]:
            raise ArgumentError(f"{output.location.name} comes from pack. Choose another folder.")
        changed = origin.what_changed(receipt.provenance.origin)
        if changed in (INPUT, CONTENT):
            self._has_changed_input = True
        return changed or output.summary(receipt, may_index=True) or ""

    def begin(self, to_delete: Sequence[str] = ()) -> None:
        """Call it before the first change."""
        if not exists(self.index.at(MARKER)):  # some stores take few writes to one name
            mark_unfinished(self._folder, self._storage)
        self._is_marked = True
        self.index.withdraw()
        concurrently(Output.remove, map(self.output, to_delete))

    def finish(self) -> bool:
        """Writes the index and removes the mark, if all ranks are done. False if they are not."""
        if not (self._is_marked or self.index.may_be_last()):
            return True
        if not self.index.add_the_rest(self._summary_if_done):
            return False
        self.index.write()
        if not exists(self.index.at(MARKER)):
            return True
        mark_finished(self._folder, self._storage)
        # A late rank may have deleted an output that looked up to date from here.
        if set(names_under(self._folder, self._storage)).issuperset(self._names):
            return True
        self.begin()
        return False

    def _summary_if_done(self, number: int) -> Summary | None:
        """Looks at the work of another rank, which may be replacing the file at this moment."""
        output = self.output_of(number)
        receipt = output.read_receipt()
        if receipt is None:
            return None
        origin = self._origin_of(number)
        may_read = self._has_changed_input or len(self._copies) < _COPIES_TO_TRUST
        changed = origin.what_changed(receipt.provenance.origin, may_read)
        if not changed:
            if origin.has_other_times(receipt.provenance.origin):
                self._copies.add(number)
            return output.summary(receipt, may_index=False) if exists(output.location) else None
        self.conflict = f"{output.location.name} was written with a difference in {changed}"
        if self._names[number] + RECEIPT_SUFFIX not in self.present:
            raise ArgumentError(
                f"{self.conflict}, by another rank and while this one ran. The job cannot finish "
                "unless all ranks have the same. Make it so, and run it again."
            )
        return None
