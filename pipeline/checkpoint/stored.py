"""Converts a `Checkpoint` to and from the stored state, whose outer form is in docs/formats.md.

A rank's state is `DIGEST:TEXT`. The text is JSON, compressed with zlib and encoded in base64, and
the digest is its 8-byte BLAKE2b. Every release must read these keys:

rank, world_size, ranks_per_node
    The rank, and the job that it belongs to.
fingerprint
    Each stage's name, and the arguments that decide the order.
epoch, step, turn
    The epoch, the step within `steps=`, and the worker that yields next.
counts
    The counters behind `stats()`.
readers
    `{stage: [state, {buffer: columns}]}` for each worker, or just once under the late split. In a
    gathered state, an empty list stands for rank 0's readers. `held` in a stage's state is the
    number of samples in its buffers. `join` keeps `SHARD/VERSION/SHARD/VERSION...` under `tables`.
    A user's stage has JSON text under `json`, and the names of its buffers begin with `user:`.
visits
    The shards that the buffers refer to, once for each pass, as the columns source, name, pass,
    size and version digest. That digest has eight hex digits. If the store has no versions or the
    URL has a query, eight more follow, from the shard's first 64 KB. A colon and the CRC-32 of its
    first 1,536 bytes may come last, to recognise the shard on another store.

Version 3 adds these:

decisions
    What each stage decided when the run began, or null before that. A `bucket` has its `survey`,
    with the groups as Python literals. A `split` has `may_cut` and `rotates`. A sliced source has
    the `usual` number of slices in a shard, the numbers for any `others`, and the kind of `cut`.
    `#origins` has the first name of each renamed stage, `#dormant` the arguments of the stages
    whose source has a weight of 0, and `#steps` is present if the run counts steps.
lists
    `{source: [n, hashes]}`, with the 64-bit hash of every n-th entry of the source's list, from
    number `rank` modulo n on. They are little-endian, in base64.
parked
    The fields of a `Parked`, for each part of a removed source that this rank keeps.
"""

import base64
import json
import re
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from hashlib import blake2b
from typing import Any, NamedTuple

from pipeline.base.errors import StateError
from pipeline.base.sample import ShardPass, without_version
from pipeline.chain.declarations import DORMANT, Decisions
from pipeline.checkpoint.stored_buffers import (
    SIGNS_OF_DAMAGE,
    SavedBuffer,
    stored_buffer,
    with_quoted_columns,
)
from pipeline.checkpoint.tracking import ReaderState
from pipeline.runtime.context import StageState
from pipeline.runtime.counts import PASSES_READ, Counts, samples_passed

# An earlier release must refuse a state that it would misread, such as one with slices.
_VERSION = 3
_MARKER = "wds_pipeline_state"
# These limit decompression, so that a small, malicious state cannot use up all memory.
_ALWAYS_ALLOWED_BYTES = 16 << 20
_LARGEST_RATIO = 64
# The fields of a `Checkpoint` that need no conversion. `check_one_run` relies on their order.
_PLAIN_KEYS = ("rank", "world_size", "ranks_per_node", "fingerprint", "epoch", "step", "turn")

# Maps each stage's name to the arguments that decide the order. A mix's sources precede the mix.
Fingerprint = dict[str, dict[str, Any]]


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
    lists: dict[str, Any]  # see `share_of_lists`
    parked: list[Parked]

    @property
    def known_stages(self) -> Fingerprint:
        """The fingerprint, with the stages of the sources whose weight was 0."""
        return (self.decisions or {}).get(DORMANT, {}) | self.fingerprint


class Relaxing(NamedTuple):
    """How strict=False changes the states as they are decoded."""

    sources: dict[str, str]  # new names for the sources in addresses
    convert: Callable[[Checkpoint], Checkpoint]  # makes all other changes


def bare_checkpoint(epoch: int, readers: list[ReaderState]) -> Checkpoint:
    """Returns a checkpoint that has nothing but its readers' states."""
    return Checkpoint(
        rank=0,
        world_size=1,
        ranks_per_node=None,
        fingerprint={},
        epoch=epoch,
        step=0,
        turn=0,
        counts={},
        readers=readers,
        decisions=None,
        lists={},
        parked=[],
    )


def progress_of(checkpoint: Checkpoint) -> tuple[float, ...]:
    return checkpoint.epoch, checkpoint.step, samples_passed(checkpoint.counts)


def encode(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns one rank's own state."""
    return as_own_states({checkpoint.rank: as_text(checkpoint)})


def as_own_states(texts: dict[int, str]) -> dict[str, Any]:
    # Each rank needs its own key, because torch.distributed.checkpoint saves a key only once.
    return {_MARKER: _VERSION, **{f"rank_{rank}": text for rank, text in texts.items()}}


def as_gathered_state(texts: Sequence[str]) -> dict[str, Any]:
    """Joins the texts of all ranks, in rank order."""
    # One string has the same shape on any world size, however a framework flattens the state.
    return {_MARKER: _VERSION, "ranks": " ".join(texts)}


def as_text(checkpoint: Checkpoint) -> str:
    """Returns one rank's state as a checksum and compressed JSON, in one string."""
    shards: dict[ShardPass, int] = {}
    document = {key: getattr(checkpoint, key) for key in _PLAIN_KEYS}
    document["counts"] = sorted(checkpoint.counts.items(), key=repr)  # not as they arrived
    document["readers"] = [_stored_reader(reader, shards) for reader in checkpoint.readers]
    document["decisions"] = checkpoint.decisions
    document["lists"] = checkpoint.lists
    document["parked"] = checkpoint.parked
    rows = [shard.stored() for shard in shards]
    document["visits"] = list(zip(*rows, strict=True))
    body = _as_json(document)
    packed = zlib.compress(body, 3)
    if len(body) > _largest_body(packed):
        packed = zlib.compress(body, 0)  # uncompressed, so that it passes the limit when loaded
    text = base64.b64encode(packed).decode()
    return f"{_digest(text)}:{text}"


def _as_json(value: Any) -> bytes:
    # A stage may keep a long list of numbers as an `array`, which is quicker to report.
    return json.dumps(value, separators=(",", ":"), default=array.tolist).encode()


def _stored_reader(reader: ReaderState, shards: dict[ShardPass, int]) -> dict[str, Any]:
    stages = {}
    for name, own in reader.items():
        buffers = {key: stored_buffer(name, held, shards) for key, held in own.buffers.items()}
        state = own.state | {"held": own.held} if buffers else own.state
        stages[name] = [state, buffers]
    return stages


def _largest_body(packed: bytes) -> int:
    return max(_ALWAYS_ALLOWED_BYTES, _LARGEST_RATIO * len(packed))


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


class Checkpoints(Sequence[Checkpoint]):
    """The saved ranks' states, in rank order.

    Each access decodes a state again, because thousands of decoded states would not fit in memory.
    """

    def __init__(self, texts: dict[int, str], relax: Relaxing | None, is_gathered: bool) -> None:
        self._texts = texts
        self._relax = relax
        self.is_gathered = is_gathered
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

    def counts(self) -> Iterator[Counts]:
        for rank in self.ranks:
            yield _decoded(rank, self._texts[rank], self._relax).counts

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
        if version > _VERSION:
            raise StateError(
                f"The state has format {version}, and this release reads up to {_VERSION}. "
                "Upgrade wds-pipeline."
            )
        if "ranks" in state:
            is_gathered = True
            gathered = str(state["ranks"]).split()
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
        packed = base64.b64decode(stored.partition(":")[2])
        unpacker = zlib.decompressobj()
        body = unpacker.decompress(packed, _largest_body(packed))
        if unpacker.unconsumed_tail:
            raise ValueError("it unpacks to far more than a state of its size can hold")
        checkpoint = _from_document(json.loads(with_quoted_columns(body)), relax)
        if checkpoint.rank != rank or not _is_sound(checkpoint):
            raise ValueError("it has an invalid rank, counter or fingerprint")
        return relax.convert(checkpoint) if relax else checkpoint
    except (*SIGNS_OF_DAMAGE, zlib.error) as error:
        raise StateError(f"The state of rank_{rank} is damaged: {error}") from None
    except (RecursionError, MemoryError):
        raise StateError(
            f"The state of rank_{rank} is damaged: it is too deep or too large"
        ) from None


def _from_document(document: dict[str, Any], relax: Relaxing | None) -> Checkpoint:
    shards = cache(partial(_shards_in, document["visits"], relax))
    return Checkpoint(
        **{key: document[key] for key in _PLAIN_KEYS},
        counts=_counts_in(document),
        readers=[_reader(stages, shards) for stages in document["readers"]],
        decisions=document.get("decisions", {}),
        lists=document.get("lists", {}),
        parked=[Parked(*entry) for entry in document.get("parked", ())],
    )


def _counts_in(document: dict[str, Any]) -> Counts:
    counts = {tuple(key) if isinstance(key, list) else key: n for key, n in document["counts"]}
    for key in counts:
        if key[0] == PASSES_READ:  # it is the sum over the readers
            counts[key] /= len(document["readers"]) or 1
    return counts


def _shards_in(columns: list[list[Any]], relax: Relaxing | None) -> list[ShardPass]:
    """Returns the shards that a state's buffers refer to by number."""
    sources, names, passes, sizes, tags = columns
    if relax:
        sources = [relax.sources.get(source, source) for source in sources]
        tags = list(map(without_version, tags))
    rows = zip(sources, map(tuple, names), array("Q", passes), sizes, tags, strict=True)
    return [ShardPass(*row) for row in rows]


def _reader(stages: dict[str, Any], shards: Callable[[], list[ShardPass]]) -> ReaderState:
    reader = {}
    for name, (state, stored) in stages.items():
        buffers = {key: SavedBuffer(held, shards) if held else [] for key, held in stored.items()}
        num_held = state.pop("held", 0)
        reader[name] = StageState(state, buffers, num_held)
    return reader


def _is_sound(saved: Checkpoint) -> bool:
    counters = saved.rank, saved.world_size, saved.epoch, saved.step, saved.turn
    return (
        all(type(counter) is int and counter >= 0 for counter in counters)
        and saved.rank < saved.world_size
        and saved.turn < max(1, len(saved.readers))
        and all(isinstance(arguments, dict) for arguments in saved.fingerprint.values())
        and all(isinstance(decided, dict) for decided in (saved.decisions or {}).values())
    )
