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
    rb"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`",
    rb"(?i)<!doctype html|<html": "an HTML page. Check the URL, and whether it needs a login",
    rb"<\?xml": "an XML document, perhaps a store's error message saved in its place",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bz2 or xz",
    rb"PK\x03\x04": "a zip archive, or a spreadsheet. Unpack it, or save it as CSV",
    PARQUET_START: "a Parquet file. Read it with shards() and read_records()",
    rb"ARROW1\0|\xff{4}": "an Arrow file. Save it as Parquet, for read_records()",
}
_YAML_NAME = re.compile(r"\.ya?ml(\.gz)?$", re.I)
# After any comments: a document marker, a list of tars, or a key with a nested block below it.
_YAML_START = re.compile(rb"(#[^\n]*\n\s*)*(---\s|- \S+\.tar\b|[\w-]+: *\r?\n(- | +\S))")


def extension_of(path: str) -> str:
    """The lower-case extension, without its dot. `splitext` is too slow for a million files."""
    stem, _, extension = path.rpartition("/")[2].lstrip(".").rpartition(".")
    return extension.lower() if stem else ""


def media_extension(data: bytes) -> str | None:
    """Returns the usual extension of the image or video format that `data` begins with."""
    return next(
        (name for name, start in _MEDIA_STARTS.items() if re.match(start, data, re.S)), None
    )


def cannot_decode(extension: str) -> str:
    return f"{UNDECODABLE_IMAGES[extension]}, which we cannot decode. Convert it to JPEG or PNG"


def undecodable_image(sample: Sample) -> str | None:
    """If the sample has an image in a format that we cannot decode, returns a message about it."""
    for name, value in sample.items():
        if field_extension(name) in UNDECODABLE_IMAGES and isinstance(value, bytes):
            return f"its {name} is {cannot_decode(field_extension(name))}"
    return None


def other_kind(head: bytes, url: str) -> str | None:
    """Says what a file is and how to use it, if it is clearly neither a tar nor a text list.

    The text is written to follow "it is" in an error message.
    """
    if extension := media_extension(head):
        what = "a video" if extension in ("mp4", "avi", "mkv") else "an image"
        return f"{what}. Read its folder with files(), or make shards with `wds-pipeline pack`"
    text = head[:512].removeprefix(b"\xef\xbb\xbf").lstrip()
    if _YAML_START.match(text) or (_YAML_NAME.search(url) and not text.startswith((b"{", b"["))):
        return "YAML. Load it yourself and pass its URLs to shards(), or list one URL on each line"
    return next((what for start, what in _OTHER_STARTS.items() if re.match(start, text)), None)
