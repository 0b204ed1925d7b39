"""A store is one class and one row."""

import ast
import io
import re
from zlib import crc32

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import (
    HttpStatusError,
    Reply,
    Transport,
    options_for,
    transport_for,
)
from pipeline.storage.schemes import STORES, Store
from tests.support.data import in_order, keys, samples_of, write_index, write_shards
from tests.support.processes import ROOT


class Shelf(Transport):
    """A made-up store. Its option `root` chooses the folder that it serves."""

    async def head(self, url):
        return await self.get(url, 0, None, "")

    async def get(self, url, start, stop, tag):
        path = self.options["root"] / url.partition("://")[2]
        if not path.is_file():
            raise HttpStatusError(404)
        data = path.read_bytes()
        body = io.BytesIO(data[start:stop])

        async def read(count):
            return body.read(count)

        where = f"bytes {start}-{(stop or len(data)) - 1}/{len(data)}"
        return Reply(206, {"content-range": where, "etag": f'"{crc32(data)}"'}, read)

    async def list_page(self, prefix, deep, token):
        root = self.options["root"]
        return [f"shelf://{path.relative_to(root)}" for path in root.rglob("*.tar")], None


@pytest.fixture
def shelf(tmp_path):
    """Adds the row, and returns the `storage=` for the store."""
    row = Store(
        ("shelf", "shelves"),
        f"{__name__}:Shelf",
        names_host=False,
        uses_fsspec=False,
        endpoint_variables=("SHELF_ROOM",),
    )
    STORES.append(row)
    yield {"root": tmp_path}
    STORES.remove(row)


def test_a_new_store_serves_patterns_folders_and_indexes(shelf, folder, all_keys):
    write_index(folder)
    for urls in ("shelves://data/{000..005}.tar", "shelf://data/*.tar", "shelf://data"):
        assert keys(in_order(urls, shelf)) == all_keys
    early = samples_of("shelf://data", passes=1, storage=shelf)
    assert sorted(keys(wp.Loader(early, num_workers=2))) == sorted(all_keys)
    source = wp.walk_index("shelf://data/index.json", passes=1, storage=shelf)
    late = wds.DataPipeline(source, wp.read_addresses(), wp.fetch())
    assert sorted(keys(late)) == sorted(all_keys)
    with pytest.raises(wp.PipelineError, match=r"gone\.tar does not exist"):
        list(in_order("shelf://data/gone.tar", shelf))


def test_the_row_sets_a_new_stores_reach_and_credentials(shelf):
    def options_at(holder, path):
        location = Location.of_file(holder, shelf).resolve(path)  # makes no request
        return options_for(location.url, location.storage)

    assert options_at("shelf://one/list", "shelves://two/a::b.tar") == shelf
    assert options_at("list", "shelf://two/a.tar") == shelf
    assert options_at("shelf://one/list", "http://127.0.0.1:9/a.tar") == {}
    for holder, path in [("shelf://one/list", "s3://two/a"), ("s3://one/list", "shelf://two/a")]:
        with pytest.raises(wp.PipelineError, match="outside its own store"):
            options_at(holder, path)


def test_a_new_stores_endpoint_tells_cached_objects_apart(shelf, tmp_path, monkeypatch):
    write_shards(tmp_path / "data", [2])
    url, cache, transports = "shelf://data/000.tar", tmp_path / "cache", set()
    for room, blocks in [("hall", 1), ("attic", 2), ("hall", 2)]:
        monkeypatch.setenv("SHELF_ROOM", room)
        assert keys(in_order(url, shelf | {"cache_dir": cache}))
        transports.add(transport_for(Location.of_file(url, shelf)))
        assert len(list(cache.glob("*.block"))) == len(transports) == blocks


def test_only_the_table_and_the_stores_know_a_store():
    schemes = {scheme for store in STORES for scheme in store.schemes} - {"http", "https", "memory"}
    special = re.compile(rf"({'|'.join(schemes)})(:.*)?|(AWS|AZURE|GOOGLE|OSS|HF)_\w+")
    clients = re.compile(
        r"pipeline\.storage\.stores|(aio)?botocore|s3fs|gcsfs|adlfs|huggingface_hub"
    )
    for path in ROOT.glob("pipeline/**/*.py"):
        text = path.read_text()
        may_know = path.name == "schemes.py" or path.parent.name == "stores"
        if may_know or not (re.search(rf"[\"']({special.pattern})", text) or clients.search(text)):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Constant):
                assert not special.fullmatch(str(node.value)), f"{path}:{node.lineno}"
            elif isinstance(node, ast.ImportFrom):
                assert not clients.match(node.module), f"{path}:{node.lineno}"
            elif isinstance(node, ast.Import):
                assert not clients.match(node.names[0].name), f"{path}:{node.lineno}"
