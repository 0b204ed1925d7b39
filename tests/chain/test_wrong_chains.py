"""No stage overwrites a field by accident, and a wrong chain raises instead of using stand-ins."""

import json

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import (
    TABLE,
    assert_balanced,
    image_bytes,
    samples_of,
    take,
    tar_bytes,
    write_index,
)

WIDE, TALL = image_bytes(24, 48), image_bytes(48, 24)
ONE_SIZE = wp.Buckets([(8, 8)])


def of(*samples):
    return wds.DataPipeline(lambda: ({"__key__": str(n), **s} for n, s in enumerate(samples)))


def recaption(sample, rng):
    return {**sample, "txt": b"new", "__key__": sample["__key__"].upper()}


def test_fetch_keeps_what_the_user_has_set(folder):
    write_index(folder)
    data = wds.DataPipeline(
        wp.shards(folder),
        wp.read_addresses(),
        wp.map_samples(recaption),
        wp.shuffle(5),
        wp.bucket(TABLE, global_batch_size=4),
        wp.split_batches(),
        wp.fetch(),
    )
    first, resumed = (wp.Loader(data, steps=2, rank=1, world_size=2) for _ in range(2))
    batches = list(first)
    resumed.load_state_dict(first.state_dict())
    for sample in (s for batch in [*batches, *resumed] for s in batch):
        assert sample["txt"] == b"new" and sample["__key__"][0] == "S" and sample["jpg"]


def test_a_member_replaces_the_indexed_field_of_its_name_unless_that_was_changed(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.json", b'{"cls": 3}'), ("a.cls", b"3")]))
    write_index(tmp_path, "--fields", "cls")
    addresses = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_addresses())
    assert [s["cls"] for s in addresses.compose(wp.fetch())] == [b"3"]
    changed = addresses.compose(wds.map(lambda s: s | {"cls": 4}), wp.fetch())
    assert [s["cls"] for s in changed] == [4]


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "a.jpg").write_bytes(WIDE)
    (tmp_path / "b.jpg").write_bytes(TALL)
    (tmp_path / "list.jsonl").write_text(json.dumps({"source": "a.jpg", "edited": "b.jpg"}))
    return wds.DataPipeline(wp.shards(tmp_path / "list.jsonl", passes=1), wp.read_records())


def test_a_second_fetch_or_decode_needs_a_rename_before_it(pairs):
    with pytest.raises(
        wp.PipelineError, match=r"fetch\('edited'\) would overwrite the jpg.*rename"
    ):
        list(pairs.compose(wp.fetch("source"), wp.fetch("edited")))
    both = pairs.compose(wp.fetch("source"), wds.rename(first="jpg"), wp.fetch("edited"))
    decode_first, decode_second = wp.decode_images(field="first"), wp.decode_images(field="jpg")
    with pytest.raises(wp.PipelineError, match=r"would overwrite the image.*rename"):
        list(both.compose(decode_first, decode_second))
    for renames in ({"first": "image"}, {"first": "image", "first_box": "crop_box"}):
        (sample,) = both.compose(decode_first, wds.rename(**renames), decode_second)
        assert (sample["first"].shape, sample["image"].shape) == ((3, 24, 48), (3, 48, 24))
        assert sample["original_size"] == (48, 24)


@pytest.mark.parametrize("column", ["image", "jpg"])
def test_a_path_gives_way_to_its_own_picture(pairs, column):
    data = pairs.compose(wds.rename(**{column: "source"}), wp.fetch(column), wp.decode_images())
    assert [sample["image"].shape for sample in data] == [(3, 24, 48)]


def test_a_size_of_the_users_is_not_overwritten():
    with pytest.raises(wp.PipelineError, match="would overwrite the original_size"):
        list(of({"jpg": WIDE, "original_size": [2400, 4800]}).compose(wp.decode_images()))


@pytest.mark.parametrize(
    "early",
    [
        [wds.decode("pil")],
        [wds.decode("rgb8")],
        [wds.decode("torchrgb8")],
        [wds.decode("pil"), wds.rename(picture="jpg")],
        [wp.decode_images()],
    ],
)
def test_an_image_that_is_decoded_already_is_an_error_at_once(folder, early):
    for batching in ([], [wp.bucket(ONE_SIZE, 1)], [wp.bucket(ONE_SIZE, 4)]):
        with pytest.raises(wp.PipelineError, match=r"already.*wds\.decode"):
            take(wp.Loader(samples_of(folder, *early, *batching, wp.decode_images())), 1)


@pytest.mark.parametrize(("field", "size"), [("mp4", 1), ("mp4", 4), ("npy", 4)])
def test_batches_of_another_kind_in_a_mix_are_an_error_at_once(folder, field, size):
    batches = wp.bucket(ONE_SIZE, size)
    sources = {"a": samples_of(folder, batches), "b": of(*[{field: b"x"}] * 8).compose(batches)}
    with pytest.raises(wp.PipelineError, match=rf"from source 'b'.*{field}.*before mix"):
        take(wds.DataPipeline(wp.mix(sources), wp.decode_images()), 2)


def test_a_source_of_other_samples_and_a_misspelt_field_are_errors(folder):
    mixed = wds.DataPipeline(wp.mix({"a": samples_of(folder), "b": of(*[{"mp4": b"x"}] * 99)}))
    with pytest.raises(wp.PipelineError, match="from source 'b'"):
        take(mixed.compose(wp.bucket(ONE_SIZE, 32), wp.decode_images()), 1)
    with pytest.raises(wp.PipelineError, match=r"no encoded jpeg among.*field="):
        take(samples_of(folder, wp.bucket(TABLE, 2), wp.decode_images(field="jpeg")), 1)


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1, [0] * 6), (2, [1, 0, 1, 1, 0, 0, 1, 0, 0, 0]), (5, [1, 0, 1, 1, 0, 0, 1, 0, 0, 0])],
)
def test_a_few_samples_without_their_image_are_just_broken(size, expected):
    bare, good = {"txt": b"x"}, {"txt": b"x", "jpg": WIDE}
    samples = of(bare, good, bare, bare, good, good, {"mp4": b"x"}, *[good] * 3)
    loader = wp.Loader(samples.compose(wp.bucket(ONE_SIZE, size), wp.decode_images()))
    fillers = [bool(sample.get("__filler__")) for batch in loader for sample in batch]
    assert fillers == expected  # a batch of one is skipped
    assert assert_balanced(loader)["dropped"] == {"broken": 4}


def test_size_names_an_image_whether_or_not_it_is_decoded(folder):
    def first(*stages):
        return take(samples_of(folder, *stages, wp.bucket(TABLE, 2, size="jpg")), 1)[0][0]

    assert first(wds.decode("pil"))["__bucket__"] == first()["__bucket__"]
    with pytest.raises(wp.PipelineError, match=r"size='jpg' must name an image.*ndarray"):
        first(wds.decode("rgb"))
