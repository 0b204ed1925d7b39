"""Tells the type of a file from its name or its first bytes."""

import re
from collections.abc import Mapping

from pipeline.base.sample import Sample, field_extension


def starts(patterns: Mapping[str, bytes]) -> re.Pattern[bytes]:
    """Joins the patterns of formats' first bytes. A match's `lastgroup` is its format's key."""
    # The groups come last, so that `re` can pass over a pattern by its first byte.
    named = [b"(?:%b)(?P<%b>)" % (start, name.encode()) for name, start in patterns.items()]
    return re.compile(b"|".join(named), re.S)


UNDECODABLE_CLIPS = {
    **dict.fromkeys(("rm", "rmvb"), "a RealMedia clip"),
    **dict.fromkeys(("h264", "h265", "hevc", "ivf", "y4m"), "a bare stream of video"),
    **dict.fromkeys(("r3d", "braw"), "a camera's raw clip"),
    "dv": "a DV clip",
    "mxf": "an MXF clip",
    "ogm": "an OGM clip",
    "wtv": "a WTV recording",
}
UNDECODABLE = {
    **UNDECODABLE_CLIPS,
    **dict.fromkeys(("heic", "heif", "hif"), "a HEIC image"),
    **dict.fromkeys(("cr2", "cr3", "nef", "arw", "dng"), "a camera's raw image"),
    "jxl": "a JPEG XL image",
    "exr": "an OpenEXR image",
    "psd": "a Photoshop image",
    "svg": "an SVG drawing",
}
_UNDECODABLE_START = starts(
    {
        "heic": rb"\0...ftyp(?:hei[cxms]|hev[cx]|mif1|msf1)",
        "cr3": rb"\0...ftypcrx ",
        "jxl": rb"\xff\x0a|\0\0\0\x0cJXL ",
        "exr": rb"v/1\x01",
        "psd": rb"8BPS\0[\1\2]",
        "svg": rb"(?:<\?xml[^>]*>\s*)?(?:<!DOCTYPE svg|<svg\s)",
        "rm": rb"\.RMF\0",
        "ivf": rb"DKIF\0",
        "y4m": rb"YUV4MPEG2 ",
        "mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",
    }
)

PARQUET_START = rb"PAR1[\x00-\x1f]"
_OTHER_STARTS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype )?html": (
        "an HTML page. Check the URL, and whether it needs a login"
    ),
    PARQUET_START: "a Parquet file. Read it with shards() and read_records()",
}


def extension_of(path: str) -> str:
    """The lower-case extension, without its dot. `splitext` is too slow for a million files."""
    stem, _, extension = path.rpartition("/")[2].lstrip(".").rpartition(".")
    return extension.lower() if stem else ""


def extension_named(path: str) -> str:
    """Like `extension_of`, but "" where the dot is just part of the name, as in `v1.2`."""
    extension = extension_of(path)
    return extension if extension.isalnum() and not extension.isdigit() else ""


def undecodable_extension(data: bytes) -> str | None:
    match = _UNDECODABLE_START.match(data)
    return match.lastgroup if match else None


def cannot_decode(extension: str) -> str:
    cure = "mp4" if extension in UNDECODABLE_CLIPS else "JPEG or PNG"
    return f"{UNDECODABLE[extension]}, which we cannot decode. Convert it to {cure}"


def why_unreadable(data: bytes, wanted: str) -> str:
    """Says what is known of a file that is in no format of an "image" or a "clip"."""
    extension = undecodable_extension(data)
    if extension:
        return f"it is {cannot_decode(extension)}"
    why = f"it begins with {data[:16]!r}" if data else "it is empty"
    return f"not a readable {wanted}; {why}"


def undecodable_image(sample: Sample) -> str | None:
    """If the sample has an image in a format that we cannot decode, returns a message about it."""
    for name, value in sample.items():
        if isinstance(value, bytes):
            extension = undecodable_extension(value) or field_extension(name)
            if extension in UNDECODABLE:
                return f"its {name} is {cannot_decode(extension)}"
    return None


def other_kind(head: bytes) -> str | None:
    """Names a file that is often found in place of a tar or a list, to follow "it is"."""
    for start, what in _OTHER_STARTS.items():
        if re.match(start, head):
            return what
    return None
