"""Decides by their names which files of a folder are its shards."""

import os
import re
from collections import Counter

from pipeline.base.errors import ArgumentError, DataError, NotFound
from pipeline.formats.indexes.index import looks_like_tar
from pipeline.media.kinds import MEDIA_EXTENSIONS, extension_of
from pipeline.storage.folders import with_slash
from pipeline.storage.urls import redacted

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
_DRAFTS = re.compile(r"(^|/)_temporary/")


def is_named_like_shard(url: str) -> bool:
    return looks_like_tar(url) or bool(_TEXT_LIST.search(url) or _PARQUET.search(url))


def is_in_working_folder(name: str) -> bool:
    """Those tools do not write tars, so a tar in a folder such as `_extra` is data."""
    return bool((_DRAFTS if looks_like_tar(name) else _WORKING_FOLDER).search(name))


def shards_among(files: list[str], folder: str) -> list[str]:
    """Returns the folder's tars, or else its record lists. `files` are the URLs under it."""
    start = len(with_slash(folder))
    files = [file for file in files if not is_in_working_folder(file[start:])]
    tars = list(filter(looks_like_tar, files))
    _check_each_is_read_once(files, tars, _TAR_AND_MORE)
    if tars:
        return tars

    media = [file for file in files if extension_of(file) in MEDIA_EXTENSIONS]
    captions = {f"{stem}.txt" for file in media for stem in (file, os.path.splitext(file)[0])}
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
    kinds = [f".{kind}" for kind, _ in Counter(map(extension_of, files)).most_common(3) if kind]
    if kinds:
        problem += f", only {' and '.join(kinds)} files"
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
