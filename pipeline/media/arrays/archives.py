"""Loads `npz` and `pt` files, which are both zip archives."""

import io
import pickletools
import re
from collections.abc import Iterator
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from pipeline.base.errors import BrokenSample, PipelineError
from pipeline.base.limits import MEMBER_BYTES, VALUE_BYTES, check_expansion
from pipeline.media.arrays import npy

# The globals that a pickle may name. torch's weights-only loader allows more, such as bytearray(n),
# which can allocate any amount of memory.
_FOR_TENSORS = re.compile(
    r"collections OrderedDict|_codecs encode|torch\._utils _rebuild_(tensor_v[23]|parameter)"
    r"|torch (Size|device|\w+Storage|bool|(b?float|u?int|complex)\d\w*)"
    r"|torch\.storage UntypedStorage"
)
# These copy their argument. Given a shared value or each other's result, they take any memory.
_COPYING = ("_codecs encode", "collections OrderedDict", "torch Size")
_BYTES_OF_A_VALUE = 256  # the rough overhead of a tensor or a dict, without its contents


def _opened(data: bytes) -> ZipFile:
    archive = ZipFile(io.BytesIO(data))
    members = archive.infolist()
    # With other compression methods, zipfile unpacks a whole block before it checks the size.
    if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
        raise ValueError("it is compressed in a way that neither NumPy nor torch writes")
    claimed = sum(member.file_size for member in members)
    MEMBER_BYTES.check(claimed, "the bytes that it claims to hold", BrokenSample)
    return archive


def _read(archive: ZipFile, member: ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size)  # without a size, read() may unpack more than that


def npz_members(data: bytes) -> Iterator[tuple[str, bytes]]:
    archive = _opened(data)
    memory = of_text = 0
    for member in archive.infolist():
        with archive.open(member) as file:
            start = file.read(npy.START_BYTES)
            start += file.read(max(0, min(npy.header_length(start), npy.MOST_HEADER) - len(start)))
        header = npy.header_of(start, member.file_size)
        memory += header.loaded_bytes
        if header.dtype.kind in "US":  # not numbers, since a mask may well be all zeros
            of_text += header.loaded_bytes
        MEMBER_BYTES.check(memory, "the memory of its values", BrokenSample)
        check_expansion(of_text, len(data), "the memory of its text", BrokenSample)
        yield member.filename.removesuffix(".npy"), _read(archive, member)


def load_npz(data: bytes) -> dict[str, Any]:
    return {name: npy.load(member) for name, member in npz_members(data)}


def load_pt(data: bytes) -> Any:
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 6):
        raise PipelineError(
            f"A pt file can run code in torch {torch.__version__}, even in its weights-only loader "
            "(CVE-2025-32434). Install torch 2.6 or later, or save as safetensors or npy."
        )
    if not data.startswith(b"PK\3\4"):
        raise ValueError("it is not in the zip format that torch.save has written since torch 1.6")
    archive = _opened(data)
    for member in archive.infolist():
        if member.filename.lower().endswith(".pkl"):
            memory = VALUE_BYTES * member.file_size  # one byte can make a list
            check_expansion(memory, len(data), "the memory of its values", BrokenSample)
            _check_pickle(_read(archive, member))
    loaded = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return _PlainCopy().of(loaded)


def _check_pickle(pickle: bytes) -> None:
    memo: dict[Any, tuple[str, Any]] = {}
    last: tuple[str, Any] = ("", None)
    most = MEMBER_BYTES.value // VALUE_BYTES
    for count, (operation, argument, _) in enumerate(pickletools.genops(pickle)):
        name = operation.name
        if count > most:
            MEMBER_BYTES.check(count * VALUE_BYTES, "the memory of its values", BrokenSample)
        if name == "GLOBAL" and not _FOR_TENSORS.fullmatch(str(argument)):
            raise ValueError(
                f"it holds a {str(argument).replace(' ', '.')}, and only tensors and plain values "
                "are ever unpickled"
            )
        if name.endswith("PUT"):
            memo[argument] = last
        elif name != "MARK":
            is_shared = name.endswith("GET")
            if is_shared:
                name, argument = memo[argument]
                is_shared = name != "BINUNICODE" or len(argument) > 1  # Python shares letters
            if last[0] == "GLOBAL" and last[1] in _COPYING and (is_shared or name == "GLOBAL"):
                raise ValueError("it copies values in a way that torch.save never does")
            last = name, argument


class _PlainCopy:
    """Copies a loaded value into plain dicts, lists, tuples and tensors that own their memory.

    A small file can expand enormously: a pickle may refer to one value many times, and a view may
    repeat one number. So the copy counts its bytes as it goes, and stops at `MEMBER_BYTES`.
    """

    def __init__(self) -> None:
        self._bytes = 0
        self._most = MEMBER_BYTES.value

    def of(self, value: Any) -> Any:
        import torch

        is_tensor = isinstance(value, torch.Tensor)
        self._bytes += _BYTES_OF_A_VALUE + (value.nbytes if is_tensor else 0)
        if self._bytes > self._most:
            MEMBER_BYTES.check(self._bytes, "the bytes that its values claim", BrokenSample)
        if is_tensor:
            # torch.save stores a slice with its whole batch. Clone it, so that the batch is freed.
            is_view = value.untyped_storage().nbytes() != value.nbytes
            return value.detach().clone() if is_view else value.detach()
        if isinstance(value, dict):
            return {name: self.of(member) for name, member in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.of, value))
        return value
