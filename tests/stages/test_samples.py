"""shuffle, map_samples and collate."""

import io
import traceback

import numpy as np
import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import pipeline as wp
from tests.support.data import (
    TABLE,
    assert_balanced,
    keys,
    ranks,
    samples_of,
    sized,
    take,
    write_shards,
)


@given(st.integers(0, 60), st.integers(1, 30), st.integers(1, 3000))
def test_shuffle_keeps_everything_within_its_caps(count, size, max_bytes):
    loader = wp.Loader(
        sized([(1, 1)] * count, jpg=None, data=bytes(100)).compose(
            wp.shuffle(size, max_bytes=max_bytes)
        )
    )
    seen = []
    for sample in loader:
        assert assert_balanced(loader)["held"] <= min(size, max_bytes // 100)
        seen.append(sample["__key__"])
    assert sorted(seen) == sorted(f"s{number}" for number in range(count))


def test_shuffle_mixes_by_its_seed():
    def order(seed):
        return [int(key[1:]) for key in keys(sized([(1, 1)] * 500).compose(wp.shuffle(100, seed)))]

    assert order(0) == order(0) != order(1)
    assert np.abs(np.array(order(0)) - np.arange(500)).mean() > 40


def test_a_pass_that_fits_is_drained_before_the_next(folder, all_keys):
    found, size = keys(take(samples_of(folder, wp.shuffle(500)), 3 * len(all_keys))), len(all_keys)
    passes = [tuple(found[at : at + size]) for at in range(0, len(found), size)]
    assert len(set(passes)) == 3 and all(sorted(own) == sorted(all_keys) for own in passes)


def roll(sample, rng):
    return {"roll": int(rng.integers(2**40))}


def test_map_samples_draws_by_address_and_pass(folder, all_keys):
    def rolls(loaders):
        return sorted((s["__key__"], s["roll"]) for loader in loaders for b in loader for s in b)

    one_size = wp.Buckets([(8, 8)])
    before = samples_of(
        folder, wp.map_samples(roll), wp.shuffle(9), wp.bucket(one_size, 4), passes=2
    )
    inside = samples_of(folder, wp.bucket(TABLE, 4), wp.map_samples(roll), passes=2)
    expected = rolls([loader := wp.Loader(before)])
    assert rolls(ranks(inside, 3)) == expected != rolls([loader])
    assert len({value for _, value in expected}) == 2 * len(all_keys)


def test_map_samples_may_filter_before_bucket_only(folder):
    odd = wp.map_samples(lambda sample, rng: sample if sample["__key__"][-1] in "13579" else None)
    loader = wp.Loader(samples_of(folder, odd, passes=1))
    assert len(list(loader)) == 23 and assert_balanced(loader)["dropped"] == {"filtered": 25}
    with pytest.raises(wp.PipelineError, match="may not shrink"):
        list(samples_of(folder, wp.bucket(TABLE, 8), odd, passes=1))


def npy(array):
    np.save(output := io.BytesIO(), array)
    return output.getvalue()


def collated(*samples, fields=None):
    batch = [{"__key__": str(number), **sample} for number, sample in enumerate(samples)]
    (result,) = wds.DataPipeline([batch].__iter__, wp.collate(fields))
    return result


def test_collate_stacks_and_decodes():
    sample = {"npy": npy(np.ones((2, 3), "f2")), "json": b'{"a": 1}', "cls": b"7\n", "mp4": b"raw"}
    batch = collated(
        sample | {"txt": "é".encode("utf-8-sig")}, sample | {"txt": "é".encode("utf-16")}
    )
    assert batch.pop("npy").shape == (2, 2, 3) and not batch.pop("__filler__").any()
    assert batch.pop("__repeat__").tolist() == [False, False]
    assert batch == {
        "__key__": ["0", "1"],
        "txt": ["é", "é"],
        "json": [{"a": 1}] * 2,
        "cls": [7, 7],
        "mp4": [b"raw"] * 2,
    }


def test_collate_refuses_differing_fields_unless_told_which():
    samples = {"txt": b"a", "cls": b"1"}, {"txt": b"b"}
    with pytest.raises(wp.PipelineError, match=r"sample '1'.*fields="):
        collated(*samples)
    assert set(collated(*samples, fields=["txt"])) == {"__key__", "txt", "__filler__", "__repeat__"}
    with pytest.raises(wp.PipelineError, match=r"shape \(3,\) in sample '1'"):
        collated({"npy": npy(np.ones(2))}, {"npy": npy(np.ones(3))})


def test_collate_does_not_take_no_fields_for_all():
    with pytest.raises(wp.PipelineError, match="fields is empty"):
        wp.collate([])
    assert "txt" not in collated({"txt": b"a"}, fields=["__key__"])


@pytest.mark.parametrize(
    ("field", "good", "bad"), [("json", b"1", b"{"), ("npy", npy(1), npy({"pickled": 1}))]
)
def test_a_mate_stands_in_for_what_cannot_be_decoded(field, good, bad):
    batch = collated({field: bad}, {field: good})
    assert batch["__key__"] == ["1", "1"] and batch["__filler__"].tolist() == [True, False]


@pytest.mark.parametrize("odd", range(4))
def test_collate_names_the_odd_one_out_wherever_it_stands(odd):
    usual = {"txt": b"a", "npy": npy(np.ones(2))}
    for other in ({"npy": usual["npy"]}, usual | {"cls": b"1"}, usual | {"npy": npy(np.ones(3))}):
        with pytest.raises(wp.PipelineError, match=f"sample '{odd}'"):
            collated(*(other if number == odd else usual for number in range(4)))


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"txt": "café".encode("cp1252")}, r"its txt .*xe9' at byte 3 is not UTF-8"),
        ({"cls": b"tabby\n"}, "its cls .*'tabby' is not a class number"),
        ({"npy": npy(np.ones(2, "M8[s]"))}, "its npy .*torch has no type"),
        ({"npy": b""}, "its npy cannot be decoded"),
    ],
)
def test_what_cannot_be_collated_is_named_with_its_cause(sample, cause):
    in_step = wp.batch(1), wp.split_batches(), wp.collate()  # so the batch may not be skipped
    with pytest.raises(wp.PipelineError, match=f"sample '0'.*{cause}"):
        list(wds.DataPipeline([{"__key__": "0"} | sample].__iter__, *in_step))


def look_up(sample, rng=None):
    return sample["missing"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "stage",
    [
        wp.map_samples(look_up),
        wds.map(look_up),
        wds.select(look_up),
        wp.bucket(TABLE, 2, size=look_up),
        wp.bucket(TABLE, 2, by=look_up),
    ],
)
def test_an_exception_in_a_users_function_keeps_its_type_and_names_the_sample(
    folder, stage, workers
):
    data = samples_of(folder, wds.map(dict), stage, wds.map(list), shuffle=False)
    with pytest.raises(KeyError) as caught:
        take(wp.Loader(data, workers), 1)
    shown = "".join(traceback.format_exception_only(caught.value))
    assert shown.count(f"sample 's0-0' of {folder}/000.tar, whose fields are ['jpg',") == 1


@pytest.mark.parametrize(
    "stage",
    [
        wds.select(lambda sample: "png" in sample),
        wp.map_samples(lambda sample, rng: None),
        wp.bucket(TABLE, 2, min_side=999),
    ],
)
def test_a_filter_that_rejects_everything_shows_the_fields(tmp_path, stage):
    write_shards(tmp_path, [2])
    seen = r"fields seen are \['jpg', 'txt', 'json'\]"
    with pytest.raises(wp.PipelineError, match=seen):
        take(wp.Loader(samples_of(tmp_path, stage)), 1)
    with pytest.warns(UserWarning, match=seen):
        assert not list(wp.Loader(samples_of(tmp_path, stage, passes=1)))
