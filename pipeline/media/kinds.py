"""Recognises file types by their names or their first bytes."""

import re
from collections.abc import Collection

from pipeline.base.sample import Sample

IMAGE_EXTENSIONS = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "gif", "bmp", "tif", "tiff")
) | {"avif", "jp2", "ppm", "pgm", "pbm"}
VIDEO_EXTENSIONS = frozenset(("mp4", "m4v", "webm", "mkv", "mov", "avi"))
PICTURE_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
SOUND_EXTENSIONS = frozenset(("m4a", "mka", "weba"))  # audio in the same containers as video
ARRAY_EXTENSIONS = frozenset(("npy", "npz", "pt", "pth", "safetensors"))
UNDECODABLE_IMAGES = {
    **dict.fromkeys(("heic", "heif", "hif"), "a HEIC image"),
    **dict.fromkeys(("cr2", "cr3", "nef", "arw", "dng"), "a camera's raw image"),
    "jxl": "a JPEG XL image",
    "exr": "an OpenEXR image",
    "psd": "a Photoshop image",
    "svg": "an SVG drawing",
}
MEDIA_EXTENSIONS = frozenset(
    (*IMAGE_EXTENSIONS, *UNDECODABLE_IMAGES, *VIDEO_EXTENSIONS, *ARRAY_EXTENSIONS)
) | {"wav", "mp3", "flac", "ogg"}
# `fetch` puts a file whose path has no extension under "bin".
_MAY_HAVE_A_SIZE = PICTURE_EXTENSIONS | ARRAY_EXTENSIONS | {*UNDECODABLE_IMAGES, "bin"}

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


def field_extension(field: str) -> str:
    return field.rpartition(".")[2]


def fields_named(name: str, fields: Collection[str]) -> list[str]:
    """Returns the fields that a user's `name` refers to.

    The name may leave out the extension, so "mask" finds `mask.png`. If nothing else matches,
    "image" finds a field that is a bare image extension, such as `jpg`.
    """
    if name in fields:
        return [name]
    split = ((field, *field.rpartition(".")) for field in fields)
    found = [field for field, stem, _, end in split if stem == name and end in _MAY_HAVE_A_SIZE]
    return found or [field for field in fields if name == "image" and field in IMAGE_EXTENSIONS]


def media_extension(data: bytes) -> str | None:
    """Returns the usual extension of the image or video format that `data` begins with."""
    return next(
        (name for name, start in _MEDIA_STARTS.items() if re.match(start, data, re.S)), None
    )


def has_video(sample: Sample) -> bool:
    return any(field_extension(name) in VIDEO_EXTENSIONS for name in sample)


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
        what = "a video" if extension in VIDEO_EXTENSIONS else "an image"
        return f"{what}. Read its folder with files(), or make shards with `wds-pipeline pack`"
    text = head[:512].removeprefix(b"\xef\xbb\xbf").lstrip()
    if _YAML_START.match(text) or (_YAML_NAME.search(url) and not text.startswith((b"{", b"["))):
        return "YAML. Load it yourself and pass its URLs to shards(), or list one URL on each line"
    return next((what for start, what in _OTHER_STARTS.items() if re.match(start, text)), None)
