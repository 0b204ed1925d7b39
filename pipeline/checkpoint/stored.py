"""The stored form of one rank's state. docs/resume.md describes it."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

from pipeline.checkpoint.fingerprint import Fingerprint
from pipeline.checkpoint.tracking import ReaderState
from pipeline.core.errors import StateError
from pipeline.core.sample import ShardPass, ShardSlice
from pipeline.core.stage import Counts, Saved

_MARKER, _VERSION = "wds_pipeline_state", 1
# A small state that unpacks to far more than its size would take all memory as it is parsed.
_ALWAYS_ALLOWED_BYTES, _LARGEST_RATIO = 16 << 20, 64


@dataclass(frozen=True)
class Checkpoint:
    rank: int
    world_size: int
    ranks_per_node: int | None
    fingerprint: Fingerprint
    epoch: int
    step: int
    turn: int
    counts: Counts
    readers: list[ReaderState]  # one per worker, or a single one under the late split


def encode(checkpoint: Checkpoint) -> dict[str, Any]:
    shard_passes: dict[ShardPass, int] = {}
    readers = [
        {
            name: [
                saved.cursor,
                {s: _columns(name, held, shard_passes) for s, held in saved.shelves.items()},
            ]
            for name, saved in reader.items()
        }
        for reader in checkpoint.readers
    ]
    document = {
        **vars(checkpoint),
        "counts": list(checkpoint.counts.items()),
        "readers": readers,
        "visits": list(zip(*(shard_pass.stored() for shard_pass in shard_passes), strict=True)),
    }
    body = json.dumps(document, separators=(",", ":")).encode()
    if len(body) > _largest_body(packed := zlib.compress(body, 3)):
        packed = zlib.compress(body, 0)  # so that whatever we hand out also loads
    text = base64.b64encode(packed).decode()
    # A key of its own for each rank: torch.distributed.checkpoint keeps one copy of equal keys.
    return {_MARKER: _VERSION, f"rank_{checkpoint.rank}": f"{_digest(text)}:{text}"}


def _columns(name: str, addresses: Sequence[Any], shard_passes: dict[ShardPass, int]) -> list[Any]:
    if not all(addresses):
        raise StateError(
            f"{name} holds items without an address, so it cannot be saved. It must hold single "
            "samples, and maps before it must keep their __x__ fields, as map_samples() does."
        )
    if not addresses:
        return []
    first, *others = zip(*addresses, strict=True)
    by_identity = {
        id(shard_pass): shard_pass for shard_pass in first
    }  # hashing each one would be slow
    numbers = {
        key: shard_passes.setdefault(shard_pass, len(shard_passes))
        for key, shard_pass in by_identity.items()
    }
    return [[numbers[id(shard_pass)] for shard_pass in first], *others]


def _largest_body(packed: bytes) -> int:
    return max(_ALWAYS_ALLOWED_BYTES, _LARGEST_RATIO * len(packed))


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def decode(states: Any) -> list[Checkpoint]:
    """The checkpoints in a state or a list of states, by rank, without copies."""
    texts: dict[str, Any] = {}
    for state in states if isinstance(states, (list, tuple)) else [states]:
        version = state.get(_MARKER) if isinstance(state, Mapping) else None
        if type(version) is not int or version < 1:
            raise StateError("This is not a Loader's state_dict(), nor a list of them")
        if version > _VERSION:
            raise StateError(
                f"The state has format {version}, and this release reads up to {_VERSION}. "
                "Upgrade wds-pipeline."
            )
        for key, text in state.items():
            if str(key).startswith("rank_") and texts.setdefault(key, text) != text:
                raise StateError(f"The list holds two different states of {key}")
    if not texts:
        raise StateError("Found no rank's state. It is damaged, or the list is empty.")
    return sorted((_decoded(*entry) for entry in texts.items()), key=lambda found: found.rank)


def _decoded(key: str, stored: Any) -> Checkpoint:
    digest, _, text = str(stored).partition(":")
    try:
        if digest != _digest(text):
            raise ValueError("its checksum is wrong")
        packed, unpacker = base64.b64decode(text), zlib.decompressobj()
        body = unpacker.decompress(packed, _largest_body(packed))
        if unpacker.unconsumed_tail:
            raise ValueError("it unpacks to far more than a state of its size can hold")
        document = json.loads(body)
        shard_passes = [
            ShardPass(s, tuple(n), *rest)
            for s, n, *rest in zip(*document.pop("visits"), strict=True)
        ]
        checkpoint = Checkpoint(**document)
        if not _is_sound(checkpoint):
            raise ValueError("its layout or its place makes no sense")
        counts = {tuple(k) if isinstance(k, list) else k: n for k, n in document["counts"]}
        readers = [
            {
                name: Saved(
                    cursor, {s: _addresses(held, shard_passes) for s, held in shelves.items()}
                )
                for name, (cursor, shelves) in reader.items()
            }
            for reader in document["readers"]
        ]
    except (ValueError, TypeError, LookupError, AttributeError, zlib.error) as error:
        raise StateError(f"The state of {key} is damaged: {error}") from None
    except (RecursionError, MemoryError):
        raise StateError(f"The state of {key} is damaged: it is too deep or too large") from None
    return replace(checkpoint, counts=counts, readers=readers)


def _is_sound(checkpoint: Checkpoint) -> bool:
    c = checkpoint
    return (
        all(type(n) is int and n >= 0 for n in (c.rank, c.world_size, c.epoch, c.step, c.turn))
        and c.rank < c.world_size
        and c.turn < len(c.readers)
        and all(isinstance(arguments, dict) for arguments in c.fingerprint.values())
    )


def _addresses(columns: list[list[int]], shard_passes: list[ShardPass]) -> list[Any]:
    if not columns:
        return []
    rows = zip(map(shard_passes.__getitem__, columns[0]), *columns[1:], strict=True)
    return list(map(ShardSlice._make, rows) if len(columns) == len(ShardSlice._fields) else rows)
