"""Tells by their names which of a folder's files are shards, or whether they are loose files."""

import os
import re

from pipeline.base.errors import ArgumentError, DataError, NotFound
from pipeline.formats.indexes.index import looks_like_tar
from pipeline.media.file_types import extension_of
from pipeline.media.kinds import MEDIA_EXTENSIONS, PICTURE_EXTENSIONS
from pipeline.storage.folders import HIDDEN_FOLDERS, NEVER_DATA, names_under, with_slash
from pipeline.storage.options import Storage
from pipeline.storage.remote.transport import Denied
from pipeline.storage.urls import is_web, redacted, scheme_of

_NO_SAMPLE = re.compile(
    rf"{NEVER_DATA.pattern}|.*\.(json|ya?ml|toml)|_.*|LICEN[CS]E|README|UNFINISHED"
)
_SUFFIXES = re.compile(r"(\.|_\d+x\d+)[^/]*$")  # as in `a.latent.npy` and `a_0640x0480_flux.npz`
_TEXT_LIST = re.compile(r"\.(csv|tsv|jsonl|ndjson|txt)(\.(gz|bz2|xz))?$", re.I)
_PARQUET = re.compile(r"\.(parquet(\.gzip)?|parq|pq)$", re.I)
_NOTES = re.compile(r"/(readme|licen[cs]e|notice|(md5|sha\d+)sums?)\.txt$", re.I)
# A shard's name with more after it: another compression, a piece, or a download in progress.
_TAR_AND_MORE = re.compile(r"(.*\.(tar|tgz))\.[^/]+$|.*\.(tzst|tlz4?)$", re.I)
_LIST_AND_MORE = re.compile(r"(.*\.(parquet|csv|tsv|jsonl|ndjson))\.[^/]+$", re.I)
_ABOUT_A_SHARD = re.compile(r"json|idx|index|md5(sum)?|sha\d*(sum)?|crc|lock|log|dvc|metadata")
# Spark, Hive and Delta Lake keep drafts and logs in folders that begin with an underscore. One with
# an equals sign is a partition.
_WORKING_FOLDER = re.compile(r"(^|/)_[^/=]*/")
_DRAFTS = re.compile(rf"(^|/)(_temporary|{HIDDEN_FOLDERS})/")


def loose_files_in(url: str, storage: Storage, with_metadata: bool = False) -> list[str]:
    """Returns the names under `url` if it is a folder for `files` rather than `shards`, else [].

    A `metadata.jsonl` beside files that are no images is a shard, unless `with_metadata`.
    """
    is_pattern = re.search(r"[*?\[{]|::", url) and not os.path.exists(url)
    if is_pattern or is_web(url) or looks_like_tar(url) or scheme_of(url) == "pipe":
        return []
    try:
        names = names_under(url, storage)
    except Denied:  # the URL may name a file, and a role may be allowed to read but not to list
        return []
    if any(map(looks_like_tar, names)):
        return []
    if any(extension_of(name) in PICTURE_EXTENSIONS for name in names):
        return names
    # Arrays, and images with other names, are samples unless a list describes them.
    others = [name for name in names if not is_named_like_shard(name)]
    others = [name for name in others if not _NO_SAMPLE.fullmatch(name.rpartition("/")[2])]
    lists = [name for name in names if is_named_like_shard(name) and not _NOTES.search(f"/{name}")]
    if not _captions_of(others).isdisjoint(lists):
        lists = [name for name in lists if extension_of(name) != "txt"]
    if with_metadata:
        lists = [name for name in lists if "/metadata." not in f"/{name.lower()}"]
    return names if others and not lists else []


def _captions_of(files: list[str]) -> set[str]:
    """Returns the names that the captions of these files may have."""
    captions = set()
    for file in files:
        for stem in (file, os.path.splitext(file)[0], _SUFFIXES.sub("", file)):
            captions.add(f"{stem}.txt")
    return captions


def is_named_like_shard(url: str) -> bool:
    return looks_like_tar(url) or bool(_TEXT_LIST.search(url) or _PARQUET.search(url))


def is_in_working_folder(name: str) -> bool:
    """Those tools do not write tars, so a tar in a folder such as `_extra` is data."""
    if _DRAFTS.search(name):
        return True
    return not looks_like_tar(name) and bool(_WORKING_FOLDER.search(name))


def shards_among(files: list[str], folder: str) -> list[str]:
    """Returns the folder's tars, or else its record lists. `files` are the URLs under it."""
    start = len(with_slash(folder))
    files = [file for file in files if not is_in_working_folder(file[start:])]
    tars = list(filter(looks_like_tar, files))
    _check_each_is_read_once(files, tars, _TAR_AND_MORE)
    if tars:
        return tars

    media = [file for file in files if extension_of(file) in MEDIA_EXTENSIONS]
    captions = _captions_of(media)
    texts = [file for file in filter(_TEXT_LIST.search, files) if not _NOTES.search(file)]
    texts = [file for file in texts if file not in captions]
    tables = list(filter(_PARQUET.search, files))
    if texts and tables:
        raise ArgumentError(
            f"The folder {redacted(folder)} holds both Parquet files and text lists, such as "
            f"{tables[0][start:]} and {texts[0][start:]}. Name the ones to read with a pattern, "
            f"such as {redacted(with_slash(folder))}**/*.parquet."
        )
    _check_each_is_read_once(files, texts or tables, _LIST_AND_MORE)
    if texts or tables:
        return texts or tables

    problem = f"The folder {redacted(folder)} holds no tar shards or record lists"
    if media:
        raise NotFound(
            f"{problem}, only loose files such as {os.path.basename(media[0])}. Read them with "
            "files(), or make shards of them with `wds-pipeline pack`."
        )
    raise NotFound(problem)


def _check_each_is_read_once(files: list[str], shards: list[str], longer: re.Pattern[str]) -> None:
    """Raises for a copy of a shard, and for a file that is named like one but would be left out."""
    read = set(shards)
    for shard in shards:
        unpacked = re.sub(r"\.(gz|bz2|xz)$", "", re.sub(r"\.tgz$", ".tar", shard))
        if unpacked != shard and unpacked in read:
            raise DataError(
                f"{redacted(shard)} seems to be a copy of {redacted(unpacked)}, so its samples "
                "would come twice. Remove one, or name the shards with a pattern."
            )
    for file in files:
        match = longer.match(file)
        if not match or is_named_like_shard(file) or match[1] in read:
            continue
        extension = extension_of(file)
        if not _ABOUT_A_SHARD.fullmatch(extension) and extension not in MEDIA_EXTENSIONS:
            raise DataError(
                f"{redacted(file)} is named like a shard, but not like one that can be read. If "
                "it is compressed, unpack it or use gzip, bz2 or xz. If it is a piece or a partial "
                "download, complete it. To leave it out, name the shards with a pattern."
            )
