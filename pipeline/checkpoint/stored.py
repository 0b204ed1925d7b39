"""Converts a `Checkpoint` to and from the stored state, which docs/formats.md describes."""

import base64
import json
import re
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from pipeline.base.batch_address import BatchAddress, Marked, unmarked
from pipeline.base.errors import StateError
from pipeline.base.sample import BUCKET, ShardPass, without_version
from pipeline.chain.declarations import DORMANT, Decisions
from pipeline.checkpoint.fingerprint import Fingerprint
from pipeline.checkpoint.stored_buffers import Columns, ShardTable, as_row, with_quoted_columns
from pipeline.checkpoint.tracking import ReaderState
from pipeline.runtime.buffer import NO_ADDRESS_HELD
from pipeline.runtime.context import Counts, StageState

# A rank's own state keeps the older version, so that earlier releases can still load it.
_MARKER, _OWN_VERSION, _GATHERED_VERSION = "wds_pipeline_state", 1, 2
# These limit decompression, so that a small, malicious state cannot use up all memory.
_ALWAYS_ALLOWED_BYTES, _LARGEST_RATIO = 16 << 20, 64
# The keys of a `Checkpoint`'s first fields, which need no conversion.
_PLAIN_KEYS = ("rank", "world_size", "ranks_per_node", "fingerprint", "epoch", "step", "turn")
_SIGNS_OF_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(OverflowError, StopIteration, zlib.error),
)


class Parked(NamedTuple):
    """What one rank of the layout then had of a source that was removed from the chain."""

    key: str  # the same for all parts of one source
    rank: int
    world_size: int
    state: str  # the state of a chain that has only this source, or "" if another part has it
    downstream: str  # a state that has only its shards and samples that had left a mix


class Checkpoint(NamedTuple):
    """One rank's state, decoded."""

    rank: int
    world_size: int
    ranks_per_node: int | None
    fingerprint: Fingerprint
    epoch: int
    step: int
    turn: int
    counts: Counts
    readers: list[ReaderState]  # one per worker, or a single one under the late split
    decisions: Decisions | None  # None if the Loader had not begun
    lists: dict[str, Any]  # see `listed.py`
    parked: list[Parked]

    @property
    def known_stages(self) -> Fingerprint:
        """The fingerprint, with the stages of the sources whose weight was 0."""
        return (self.decisions or {}).get(DORMANT, {}) | self.fingerprint


class Relaxing(NamedTuple):
    """How strict=False changes the states as they are decoded."""

    sources: dict[str, str]  # new names for the sources in addresses
    convert: Callable[[Checkpoint], Checkpoint]  # makes all other changes


def progress_of(checkpoint: Checkpoint) -> tuple[float, ...]:
    return checkpoint.epoch, checkpoint.step, checkpoint.counts.get("delivered", 0)


def encode(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns one rank's own state."""
    return as_own_states({checkpoint.rank: as_text(checkpoint)})


def as_own_states(texts: dict[int, str]) -> dict[str, Any]:
    # Each rank needs its own key, because torch.distributed.checkpoint saves a key only once.
    return {_MARKER: _OWN_VERSION, **{f"rank_{rank}": text for rank, text in texts.items()}}


def as_gathered_state(texts: Sequence[str]) -> dict[str, Any]:
    """Joins the texts of all ranks, in rank order."""
    # One string has the same shape on any world size, however a framework flattens the state.
    return {_MARKER: _GATHERED_VERSION, "ranks": " ".join(texts)}


def as_text(checkpoint: Checkpoint, omit_readers: bool = False) -> str:
    """Returns one rank's state as a checksum and compressed JSON, in one string.

    `omit_readers` leaves out the readers' states and the lists. Use it only in a gathered state,
    where decoding takes them from rank 0.
    """
    table: dict[ShardPass, int] = {}
    readers = [
        {name: _stored_stage(name, own, table) for name, own in reader.items()}
        for reader in ([] if omit_readers else checkpoint.readers)
    ]
    document = {
        **dict(zip(_PLAIN_KEYS, checkpoint, strict=False)),
        "counts": list(checkpoint.counts.items()),
        "readers": readers,
        "decisions": checkpoint.decisions,
        "lists": {} if omit_readers else checkpoint.lists,
        "parked": checkpoint.parked,
        "visits": list(zip(*(shard.stored() for shard in table), strict=True)),
    }
    body = _as_json(document)
    if len(body) > _largest_body(packed := zlib.compress(body, 3)):
        packed = zlib.compress(body, 0)  # uncompressed, so that it passes the limit when loaded
    text = base64.b64encode(packed).decode()
    return f"{_digest(text)}:{text}"


def _as_json(value: Any) -> bytes:
    # A stage may keep a long list of numbers as an `array`, which is quicker to report.
    return json.dumps(value, separators=(",", ":"), default=_as_list).encode()


def _as_list(value: Any) -> list[int]:
    if not isinstance(value, array):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return value.tolist()


def _stored_stage(name: str, own: StageState, table: dict[ShardPass, int]) -> list[Any]:
    buffers: dict[str, Any] = {}
    for buffer, addresses in own.buffers.items():
        if {*map(type, addresses)}.isdisjoint((BatchAddress, Marked)):
            buffers[buffer] = _columns(name, addresses, table)
        else:
            leaves: list[Any] = []
            nests = [_stored_nest(address, leaves) for address in addresses]
            buffers[buffer] = {"nests": nests, "columns": _columns(name, leaves, table)}
    return [own.state | {"held": own.held} if buffers else own.state, buffers]


def _stored_nest(address: Any, leaves: list[Any]) -> dict[str, Any]:
    if type(address) is BatchAddress:
        members = [_stored_nest(member, leaves) for member in address.members]
        return {"collated" if address.is_collated else "list": members}
    leaves.append(unmarked(address))
    return address.marks if type(address) is Marked else {}


def _nest(stored: dict[str, Any], leaves: Iterator[Any]) -> Any:
    if (members := stored.get("list", stored.get("collated"))) is not None:
        return BatchAddress(tuple([_nest(m, leaves) for m in members]), "collated" in stored)
    if isinstance(stored.get(BUCKET), list):
        stored[BUCKET] = tuple(stored[BUCKET])
    return Marked(next(leaves), stored) if stored else next(leaves)


def _columns(name: str, addresses: Sequence[Any], table: dict[ShardPass, int]) -> list[Any]:
    if not all(addresses):
        raise StateError(f"{name} {NO_ADDRESS_HELD}")
    if not addresses:
        return []
    first, *others = zip(*map(as_row, addresses), strict=True)
    by_identity = {id(shard): shard for shard in first}  # hashing each one would be slow
    numbers = {key: table.setdefault(shard, len(table)) for key, shard in by_identity.items()}
    return [[numbers[id(shard)] for shard in first], *others]


def _largest_body(packed: bytes) -> int:
    return max(_ALWAYS_ALLOWED_BYTES, _LARGEST_RATIO * len(packed))


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


class Checkpoints(Sequence[Checkpoint]):
    """The saved ranks' states, in rank order.

    Each access decodes a state again, because thousands of decoded states would not fit in memory.
    """

    def __init__(self, texts: dict[int, str], relax: Relaxing | None, is_gathered: bool) -> None:
        self._texts, self._relax, self.is_gathered = texts, relax, is_gathered
        self.ranks = sorted(texts)

    def __len__(self) -> int:
        return len(self.ranks)

    def relaxed(self, relax: Relaxing | None) -> "Checkpoints":
        return Checkpoints(self._texts, relax, self.is_gathered)

    def __getitem__(self, at: Any) -> Any:
        rank = self.ranks[at]
        checkpoint = _decoded(rank, self._texts[rank], self._relax)
        if checkpoint.readers:
            return checkpoint
        if not (self.is_gathered and rank):
            raise StateError(f"The state of rank_{rank} is damaged: it has no readers")
        first = self[0]
        return checkpoint._replace(readers=first.readers, lists=first.lists)

    def check_one_run(self, known: Checkpoint) -> None:
        """Raises unless all states have the world size and the fingerprint of `known`.

        The first bytes of a state usually show that, so most states need not be decoded.
        """
        fingerprint = b',"fingerprint":%b,' % _as_json(known.fingerprint)
        for at, rank in enumerate(self.ranks):
            head = _head(self._texts[rank], len(fingerprint) + 100)
            start = b'{"rank":%d,"world_size":%d,' % (rank, known.world_size)
            if not (head.startswith(start) and fingerprint in head):
                other = self[at]
                for name in ("world_size", "fingerprint"):
                    if getattr(other, name) != getattr(known, name):
                        raise StateError(
                            f"The states in the list come from different runs: their {name} differs"
                        )


def decode(states: Any, relax: Relaxing | None = None) -> Checkpoints:
    """Returns a `Checkpoint` for each rank in a state, or in a list of states.

    With `relax`, the versions of the saved shards are blanked, so those shards may have changed.
    Shards that are opened after the resume are checked as usual.
    """
    texts: dict[str, Any] = {}
    is_gathered = False
    for state in states if isinstance(states, (list, tuple)) else [states]:
        version = state.get(_MARKER) if isinstance(state, Mapping) else None
        if type(version) is not int or version < 1:
            raise StateError("This is not a Loader's state_dict(), or a list of such states")
        if version > _GATHERED_VERSION:
            raise StateError(
                f"The state has format {version}, and this release reads up to "
                f"{_GATHERED_VERSION}. Upgrade wds-pipeline."
            )
        if version == _GATHERED_VERSION:
            gathered, is_gathered = str(state.get("ranks", "")).split(), True
            state = {f"rank_{rank}": text for rank, text in enumerate(gathered)}
        for key, text in state.items():
            if str(key).startswith("rank_") and texts.setdefault(key, text) != text:
                raise StateError(f"The list holds two different states of {key}")
    if not texts:
        raise StateError("Found no rank's state. It is damaged, or the list is empty.")
    for key, stored in texts.items():
        digest, _, text = str(stored).partition(":")
        if not re.fullmatch("rank_(0|[1-9][0-9]{0,17})", key):
            raise StateError(f"The state of {key} is damaged: its key names no rank")
        if digest != _digest(text):
            raise StateError(f"The state of {key} is damaged: its checksum is wrong")
    by_rank = {int(key.removeprefix("rank_")): str(stored) for key, stored in texts.items()}
    return Checkpoints(by_rank, relax, is_gathered)


def _head(stored: str, size: int) -> bytes:
    """Returns about `size` bytes from the start of a state's JSON, or none if it is damaged."""
    start = stored.find(":") + 1
    try:
        packed = base64.b64decode(stored[start : start + 4 * size])
        return zlib.decompressobj().decompress(packed, size)
    except (ValueError, zlib.error):
        return b""


def _decoded(rank: int, stored: str, relax: Relaxing | None) -> Checkpoint:
    try:
        packed, unpacker = base64.b64decode(stored.partition(":")[2]), zlib.decompressobj()
        body = unpacker.decompress(packed, _largest_body(packed))
        if unpacker.unconsumed_tail:
            raise ValueError("it unpacks to far more than a state of its size can hold")
        document = json.loads(with_quoted_columns(body))
        if relax and (shard_columns := document["visits"]):
            shard_columns[0] = [relax.sources.get(name, name) for name in shard_columns[0]]
            shard_columns[-1] = list(map(without_version, shard_columns[-1]))
        table = ShardTable(document["visits"])
        counts = {tuple(k) if isinstance(k, list) else k: n for k, n in document["counts"]}
        readers = [
            {name: _stage(own, table) for name, own in reader.items()}
            for reader in document["readers"]
        ]
        plain = [document[key] for key in _PLAIN_KEYS]
        decisions, lists = document.get("decisions", {}), document.get("lists", {})
        parked = [Parked(*entry) for entry in document.get("parked", ())]
        checkpoint = Checkpoint._make([*plain, counts, readers, decisions, lists, parked])
        if checkpoint.rank != rank or not _is_sound(checkpoint):
            raise ValueError("it has an invalid rank, counter or fingerprint")
        if relax:
            checkpoint = relax.convert(checkpoint)
    except _SIGNS_OF_DAMAGE as error:
        raise StateError(f"The state of rank_{rank} is damaged: {error}") from None
    except (RecursionError, MemoryError):
        raise StateError(
            f"The state of rank_{rank} is damaged: it is too deep or too large"
        ) from None
    return checkpoint


def _is_sound(checkpoint: Checkpoint) -> bool:
    c = checkpoint
    return (
        all(type(n) is int and n >= 0 for n in (c.rank, c.world_size, c.epoch, c.step, c.turn))
        and c.rank < c.world_size
        and c.turn < max(1, len(c.readers))
        and all(isinstance(arguments, dict) for arguments in c.fingerprint.values())
        and all(isinstance(decided, dict) for decided in (c.decisions or {}).values())
    )


def _stage(stored: Any, table: ShardTable) -> StageState:
    state, buffers = stored
    held, addresses = state.pop("held", 0), {b: _addresses(buffers[b], table) for b in buffers}
    return StageState(state, addresses, held)


def _addresses(stored: Any, table: ShardTable) -> Sequence[Any]:
    if isinstance(stored, dict):
        leaves = iter(_addresses(stored["columns"], table))
        return [_nest(nest, leaves) for nest in stored["nests"]]
    return Columns(stored, table) if stored else []
