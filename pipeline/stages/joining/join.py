"""The `join` stage."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.base.arguments import one_of
from pipeline.base.errors import ArgumentError
from pipeline.base.seeds import digest
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Decisions, State
from pipeline.chain.links import DecidingStage, Link
from pipeline.chain.traits import CONVERTER_TRAITS
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.joining.finding import JoinedShard
from pipeline.stages.joining.folder_table import FolderTable
from pipeline.stages.joining.joiners import FolderJoiner, TableJoiner
from pipeline.stages.joining.opening import Wanted, may_be_joined, open_table
from pipeline.stages.joining.shard_tables import Groups, ShardTables
from pipeline.stages.joining.table import HeldTable, Table
from pipeline.stages.joining.versions import merged_versions
from pipeline.storage.access import open_file
from pipeline.storage.folders import is_folder
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import Denied
from pipeline.storage.shard_names import SHARD
from pipeline.storage.unfinished import check_whole
from pipeline.storage.urls import local_path, redacted


class _Cached(NamedTuple):
    stamp: object  # changes when the table's file does
    table: Table


class join(BuiltinStage, DecidingStage):
    """Adds a table's columns to each sample, from the row whose column `on` equals its `__key__`.

    Put it anywhere after the reading stage or `files`. It also works inside batches. If you filter
    on a joined column, join and filter before `fetch`, so that dropped samples are never loaded.
    The rows may be in any order. See docs/joining.md.

    Args:
        url: A table in Parquet, JSON Lines or CSV, or a tar whose members become fields. `{shard}`
            is replaced by the name of the sample's shard, without its extension. Without `{shard}`,
            all samples use the same table. It may then be a folder, whose files become fields: in
            `mask/`, the file `x/1.png` is the `mask.png` of the key `x/1`.
        on: The column that holds the keys, which are compared as text. It is ignored for a tar or a
            folder.
        fields: The columns to add. The default is all of them. Pass a dict of `{column: field}` to
            rename them. Only a dict may replace a field that the sample has, unless it is empty.
        missing: What to do if a sample has no row. "error" raises. "drop" drops the sample, or in a
            batch replaces it with a stand-in. "keep" sets its new fields to None.
        storage: Options for the table's store, such as `endpoint_url`.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("web/"), wp.split(), wp.read_tars())
        >>> data = samples.compose(wp.join("web/{shard}.parquet", fields=["status"]))
        >>> next(iter(data))["status"]
        'success'
    """

    kind = "join"
    traits = replace(CONVERTER_TRAITS, may_add_payload=True, needs_keys=True)

    def __init__(
        self,
        url: str | os.PathLike[str],
        on: str = "key",
        fields: Sequence[str] | Mapping[str, str] | None = None,
        missing: str = "error",
        *,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(on, str) or not on:
            raise ArgumentError(f"on must be the name of a column, not {on!r}")
        self.location = Location.of_file(url, storage)
        self.wanted = Wanted(on, _checked(fields))
        self.is_by_shard = SHARD in self.location.url
        self.may_replace = isinstance(fields, Mapping)
        self.missing = one_of("missing", missing, ("error", "drop", "keep"))
        self._cached: _Cached | None = None
        self._groups: dict[str, Groups] = {}

    @lazy
    def folder(self) -> FolderTable | None:
        """The folder that the URL names. It is listed once, and workers get it with the stage."""
        is_a_folder = False
        if not self.is_by_shard:
            with suppress(Denied):  # a role may be allowed to read a table, but not to list
                is_a_folder = is_folder(self.location.url, self.location.storage)
        return FolderTable(self.location, self.wanted.fields) if is_a_folder else None

    def only_table(self) -> Table:
        """Returns the table for a URL without `{shard}`.

        It is cached until its file changes, so that epochs and forked workers share it.
        """
        with closing(open_file(self.location, head_bytes=0)) as file:
            size, tag, _ = file.info
        path = local_path(self.location.url)
        stamp = size, tag, os.stat(path).st_mtime_ns if path else None
        if self._cached and tag and self._cached.stamp == stamp:
            return self._cached.table
        table = open_table(self.location, self.wanted)
        check_whole(self.location)
        # A large tar is not cached, because its open stream cannot be shared with a worker.
        self._cached = _Cached(stamp, table) if isinstance(table, HeldTable) else None
        return table

    def files_for(self, url: str, source: str, is_loose: bool) -> list[Location]:
        """Returns the files that it reads for a shard, or a loose folder, of a source of a mix.

        If they are the same for all shards, so is the list object.
        """
        if not self.is_by_shard:
            return self._shared_files
        shard = JoinedShard(redacted(url).rstrip("/"), source)
        return self.shard_tables(None).files_for(shard, is_loose)

    @lazy
    def _shared_files(self) -> list[Location]:
        return self.folder.files() if self.folder else [self.location]

    def shard_tables(self, link: Link | None) -> ShardTables:
        return ShardTables(self.location, self.wanted, link, self._groups)

    def decide(self, link: Link, decisions: Decisions) -> None:
        """It only opens what all readers need, such as groups, so that forked workers share it."""
        if self.is_by_shard:
            self.shard_tables(link)

    def config(self) -> State:
        on, fields = self.wanted.on, self.wanted.fields
        return {
            "location": digest(self.location.name)[:8],
            "version": None if self.is_by_shard else (self.folder or self.only_table()).version,
            "on": on,
            "fields": [list(pair) for pair in fields.items()] if fields else fields,
            "missing": self.missing,
        }

    def relaxed(self, state: State) -> State:
        return state | {"tables": ""}

    def merge_states(self, states: list[State]) -> State:
        return {"tables": merged_versions(state.get("tables", "") for state in states)}

    def run(self, items: Any, context: Context) -> Runner:
        if self.folder:
            return FolderJoiner(self, self.folder, context)
        return TableJoiner(self, context)

    def __getstate__(self) -> dict[str, Any]:
        # Reading is as fast as unpickling.
        return {**super().__getstate__(), "_cached": None, "_groups": {}}

    def __repr__(self) -> str:
        return f"join({self.location.name!r})"


def _checked(fields: Any) -> dict[str, str] | None:
    if fields is None:
        return None
    names = list(fields.values()) if isinstance(fields, Mapping) else fields
    is_list = isinstance(names, list | tuple)
    if not is_list or not all(isinstance(name, str) and name for name in (*fields, *names)):
        raise ArgumentError(f"fields must be a list, or {{column: field}}, not {fields!r}")
    if len(set(names)) < len(names) or not all(map(may_be_joined, names)):
        raise ArgumentError(
            f"The new fields must be distinct, and names like __x__ are reserved. Got {names}"
        )
    return dict(zip(fields, names, strict=True))
