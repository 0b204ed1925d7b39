"""Tells the type of a file from its name or its first bytes."""

import re

from pipeline.base.sample import Sample, field_extension

UNDECODABLE_IMAGES = {
    **dict.fromkeys(("heic", "heif", "hif"), "a HEIC image"),
    **dict.fromkeys(("cr2", "cr3", "nef", "arw", "dng"), "a camera's raw image"),
    "jxl": "a JPEG XL image",
    "exr": "an OpenEXR image",
    "psd": "a Photoshop image",
    "svg": "an SVG drawing",
}

PARQUET_START = rb"PAR1[\x00-\x1f]"
_MEDIA_STARTS = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "tif": rb"II\*\0|MM\0\*",
    "bmp": rb"BM....\0\0\0\0",
    "avif": rb"....ftypavi[fs]",
    "heic": rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    "jxl": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "mp4": rb"\0...ftyp",
    "avi": rb"RIFF....AVI ",
    "mkv": rb"\x1aE\xdf\xa3",
}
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


def media_extension(data: bytes) -> str | None:
    """Returns the usual extension of the image or video format that `data` begins with."""
    for extension, start in _MEDIA_STARTS.items():
        if re.match(start, data, re.S):
            return extension
    return None


def cannot_decode(extension: str) -> str:
    return f"{UNDECODABLE_IMAGES[extension]}, which we cannot decode. Convert it to JPEG or PNG"


def undecodable_image(sample: Sample) -> str | None:
    """If the sample has an image in a format that we cannot decode, returns a message about it."""
    for name, value in sample.items():
        if field_extension(name) in UNDECODABLE_IMAGES and isinstance(value, bytes):
            return f"its {name} is {cannot_decode(field_extension(name))}"
    return None


def other_kind(head: bytes) -> str | None:
    """Names a file that is often found in place of a tar or a list, to follow "it is"."""
    for start, what in _OTHER_STARTS.items():
        if re.match(start, head):
            return what
    return None
