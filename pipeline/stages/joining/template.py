"""Expands `{shard}` in the URL of a joined table."""

from dataclasses import replace
from urllib.parse import quote

from pipeline.core.errors import ArgumentError
from pipeline.storage.location import Location
from pipeline.storage.urls import is_web, scheme_of, shard_name

SHARD = "{shard}"


def table_for(template: Location, name: str) -> Location:
    url = template.url.replace(SHARD, quote(name) if is_web(template.url) else name)
    # An index can give a shard any name, such as "pipe:rm". The name must not turn a local path
    # into a command or a URL.
    is_path = not scheme_of(template.url)
    return replace(template, url=f"./{url}" if is_path and scheme_of(url) else url)


def shared_name(template: Location, url: str) -> ArgumentError:
    table = table_for(template, shard_name(url))
    return ArgumentError(
        f"{url} and another shard have the same name, so both would be joined with {table.name}. "
        "Make each folder a source of mix(), with its own join()."
    )
