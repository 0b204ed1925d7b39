"""The extensions and the first bytes of the image formats that we decode."""

from pipeline.media.file_types import starts

EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif jif pjpeg pjp mpo png apng webp gif bmp tif tiff avif "  # noqa: SIM905
    "jp2 j2k jpf jpx ppm pgm pbm pnm".split()
)
_NETPBM_SIZE = rb"\n(?:#[^\n]*\n)*\d+\s\d+\n"
START = starts(
    {
        "jpg": rb"\xff\xd8\xff",
        "png": rb"\x89PNG\r\n\x1a\n",
        "gif": rb"GIF8[79]a",
        "webp": rb"RIFF....WEBP",
        "tif": rb"II\*\0|MM\0\*|II\+\0\x08\0\0\0",
        "bmp": rb"BM....\0\0\0\0",
        # An AVIF may have HEIF's general brand, and list its own among the others.
        "avif": rb"\0...ftyp(?:m[is]f1(?:....){1,6}?)?avi[fs]",
        "jp2": rb"\0\0\0\x0cjP  \r\n",
        "j2k": rb"\xff\x4f\xff\x51\0",
        "pbm": b"P4" + _NETPBM_SIZE,
        "pgm": b"P5" + _NETPBM_SIZE,
        "ppm": b"P6" + _NETPBM_SIZE,
    }
)
JPEG = b"\xff\xd8\xff"
PNG = b"\x89PNG\r\n\x1a\n"
START_OF_SCAN = 0xDA  # the marker that ends a JPEG's header
