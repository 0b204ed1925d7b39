"""Where the table of a shard is."""

from dataclasses import replace
from urllib.parse import quote

from pipeline.core.errors import ArgumentError
from pipeline.storage.location import Location, is_web, scheme_of, shard_name

SHARD = "{shard}"


def table_for(template: Location, name: str) -> Location:
    url = template.url.replace(SHARD, quote(name) if is_web(template.url) else name)
    # An index may give a shard any name, but that must not make a command or a host of the path.
    is_path = not scheme_of(template.url)
    return replace(template, url=f"./{url}" if is_path and scheme_of(url) else url)


def shared_name(template: Location, url: str) -> ArgumentError:
    table = table_for(template, shard_name(url))
    return ArgumentError(
        f"{url} and another shard have one name, so both would be joined with {table.name}. Make "
        "each folder a source of mix(), with its own join()."
    )
