"""Expands `{shard}` in the URL of a joined table."""

from dataclasses import replace
from urllib.parse import quote

from pipeline.base.errors import ArgumentError
from pipeline.storage.location import Location
from pipeline.storage.reach import OutOfReach, is_chain, is_inside
from pipeline.storage.urls import as_path, is_web, scheme_of, shard_name

SHARD = "{shard}"


def table_for(template: Location, name: str) -> Location:
    is_encoded = is_web(template.url) or scheme_of(template.url) == "file"
    url = template.url.replace(SHARD, quote(name) if is_encoded else name)
    if not scheme_of(template.url):
        url = as_path(url)
    before = template.url.partition(SHARD)[0]
    # An index can give a shard any name, such as "..".
    if is_chain(name, url) or not is_inside(url, before[: before.rfind("/") + 1] or "./"):
        raise OutOfReach(f"A shard is named {name!r}, which leads out of {template.name}")
    return replace(template, url=url)


def shared_name(template: Location, url: str) -> ArgumentError:
    table = table_for(template, shard_name(url))
    return ArgumentError(
        f"{url} and another shard have the same name, so both would be joined with {table.name}. "
        "Make each folder a source of mix(), with its own join()."
    )
