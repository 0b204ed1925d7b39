"""Cached latents: their tensors, their sizes, and files that are not what they claim."""

import collections
import io
import json
import pickle
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import webdataset as wds

import pipeline as wp
from tests.support.data import (
    assert_balanced,
    image_bytes,
    in_order,
    keys,
    ranks,
    samples_of,
    take,
    write_index,
)
from tests.support.jobs import latent, npy, pt, saved, source, write_samples
from tests.support.processes import python
from tests.support.servers import Files
from tests.support.versions import needs_pt

EXACT = wp.Buckets.exact()
WRITERS = {
    "npy": lambda tensor: npy(tensor.numpy()),
    "npz": lambda tensor: saved(np.savez_compressed, latents=tensor.numpy(), size=[512, 512]),
    "safetensors": lambda tensor: safetensors.torch.save({"latents": tensor}, {"by": "a VAE"}),
    "pt": pt,
    "pth": lambda tensor: pt({"latents": tensor, "caption": "a cat"}),
}


def formats(*kinds):
    return [pytest.param(kind, marks=[needs_pt] * kind.startswith("pt")) for kind in kinds]


def decoded(field, data):
    (sample,) = source([{field: data}], wp.decode_tensors())
    return sample[field]


def why_broken(field, data, caplog):
    caplog.clear()
    sound = {field: WRITERS[field](torch.zeros(1))}
    loader = wp.Loader(source([{field: data}, sound], wp.decode_tensors()))
    assert keys(loader) == ["1"] and loader.stats()["dropped"] == {"broken": 1}
    return caplog.text


def assert_same(found, expected):
    assert found.dtype == expected.dtype and found.shape == expected.shape
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("kind", formats(*WRITERS))
def test_each_format_gives_its_tensor_and_its_size(kind):
    tensor = torch.randn(4, 6, 9).half()
    field, data = f"latent.{kind}", WRITERS[kind](tensor)
    found = decoded(field, data)
    assert_same(found if kind in ("npy", "pt") else found["latents"], tensor)
    for value in (data, found):
        sample = {field: value}
        sizes = [wp.size_of(sample, name) for name in (None, field, "latent")]
        assert sizes == [(6, 9)] * 3


def test_safetensors_come_out_as_the_library_loads_them():
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn"
    names += " uint16 complex64"
    tensors = {n: (torch.rand(3, 5) * 9).to(getattr(torch, n)) for n in names.split()}
    data = safetensors.torch.save(tensors | {"none": torch.ones(0, 2), "one": torch.tensor(2.5)})
    found = decoded("safetensors", data)
    assert found.keys() == {*tensors, "none", "one"} and found["none"].shape == (0, 2)
    for name, expected in (tensors | {"one": torch.tensor(2.5)}).items():
        assert_same(found[name], expected)


def test_safetensors_keep_the_order_of_their_header():
    names = list("qwertyui")
    data = described(**{name: ([8], [8 * n, 8 * n + 8]) for n, name in enumerate(names)})
    assert list(decoded("safetensors", data)) == names


def test_measuring_needs_no_torch():
    program = "import sys, pipeline.media.description; print('torch' in sys.modules)"
    assert python("-c", program).strip() == "False"


@needs_pt
def test_bfloat16_goes_through_workers_from_every_format(tmp_path):
    tensor = torch.randn(4, 3, 5).bfloat16()
    as_jax_saves_it = npy(tensor.view(torch.int16).numpy().view("V2"))
    members = {
        "npy": as_jax_saves_it,
        "pt": pt(tensor),
        "safetensors": WRITERS["safetensors"](tensor),
    }
    write_samples(tmp_path, [4], lambda *_: members)
    stages = wp.bucket(EXACT, 2, size="safetensors"), wp.decode_tensors(), wp.collate()
    batch, _ = wp.Loader(samples_of(tmp_path, *stages, passes=1), 1)
    for found in (batch["npy"], batch["pt"], batch["safetensors"]["latents"]):
        assert_same(found, torch.stack([tensor, tensor]))


def test_arrays_as_people_save_them():
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    newest = saved(np.lib.format.write_array, values, (3, 0))
    for data in (npy(values.astype(">f4")), npy(np.asfortranarray(values)), newest):
        assert_same(found := decoded("npy", data), torch.from_numpy(values))
        found += 1  # the tensor must be writable
    found = decoded("npz", saved(np.savez, caption="a cat", tags=["a", "b"], step=3))
    assert found == {"caption": "a cat", "tags": ["a", "b"], "step": torch.tensor(3)}


@needs_pt
def test_a_pt_file_gives_plain_tensors_that_own_their_memory():
    whole = torch.randn(50, 4, 3, 3, requires_grad=True)
    value = {"one": whole[7], "more": [torch.nn.Parameter(torch.ones(2))], "shape": whole.shape}
    found = decoded("pt", pt(collections.OrderedDict(value)))
    assert_same(found["one"], whole[7])
    assert found["one"].untyped_storage().nbytes() == 4 * 36 and found["shape"] == whole.shape
    assert not found["one"].requires_grad and type(found["more"][0]) is torch.Tensor
    assert type(pickle.loads(pickle.dumps(found))) is dict


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@needs_pt
def test_nothing_else_is_ever_unpickled(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    trap = Touch(tmp_path / "touched")
    objects = np.array([trap], object)
    for field, data, why in (
        ("npy", npy(objects), "never unpickled"),
        ("npz", saved(np.savez, objects), "never unpickled"),
        ("npy", pickle.dumps(trap), "does not begin with an npy header"),
        ("pt", pt(trap), "io.open, and only tensors"),
        ("pt", pt(trap, pickle_protocol=4), "Weights only"),
        ("pth", pt(trap, _use_new_zipfile_serialization=False), "not in the zip format"),
        ("pt", pickle.dumps(trap), "not in the zip format"),
    ):
        assert why in why_broken(field, data, caplog)
        with pytest.raises(wp.BrokenSample, match=why):
            wp.size_of({field: data})
    assert len(list(source([{"pkl": pickle.dumps(trap)}], wp.decode_tensors()))) == 1
    assert not trap.path.exists()
    pickle.loads(pickle.dumps(trap)).close()
    assert trap.path.exists()


def test_pt_needs_torch_2_6(monkeypatch):
    data = pt(torch.ones(2, 2))
    monkeypatch.setattr(torch, "__version__", "2.6.0a0+git1234")
    assert decoded("pt", data).shape == (2, 2)
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was loaded"))
    for attempt in (lambda: decoded("pt", data), lambda: wp.size_of({"pt": data})):
        with pytest.raises(wp.PipelineError, match=r"torch 2\.6 or later") as raised:
            attempt()
        assert not isinstance(raised.value, wp.BrokenSample)
    assert decoded("npy", npy(np.ones(3))).shape == (3,)


def claiming(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header) + bytes(64)


def described(**tensors):
    header = {n: {"dtype": "U8", "shape": s, "data_offsets": at} for n, (s, at) in tensors.items()}
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + bytes(64)


def zipped(data, method=zipfile.ZIP_DEFLATED, stated=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("a.npy", data)
        archive.filelist[0].file_size = stated or len(data)
    return file.getvalue()


class Allocation:
    def __reduce__(self):
        return bytearray, (1 << 30,)


def hollow_pt():
    """A pt file whose pickle describes a gigabyte, but whose data is only 400 KB."""
    whole, claim = zipfile.ZipFile(io.BytesIO(pt(torch.ones(100_000)))), struct.Struct("<i").pack
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in whole.namelist():
            archive.writestr(name, whole.read(name).replace(claim(100_000), claim(1 << 28)))
    return file.getvalue()


def doubled(times):
    return [doubled(times - 1)] * 2 if times else []


@pytest.mark.parametrize(
    ("field", "make", "why"),
    [
        ("npy", lambda: claiming((4, 8000, 8000)), "1,024,000,000 bytes, and it has 64"),
        ("npy", lambda: claiming((1 << 40, 1 << 40)), "its header claims"),
        ("npy", lambda: claiming((-1, 4)), "its header claims"),
        ("npz", lambda: zipped(claiming((4, 8000, 8000))), "its header claims"),
        ("npz", lambda: zipped(npy(np.zeros(4 << 20))), "MAX_MEMBER_BYTES"),
        ("npz", lambda: zipped(npy(np.zeros(4 << 20)), stated=999), "CRC"),
        ("npz", lambda: zipped(b"a", zipfile.ZIP_BZIP2), "compressed in a way"),
        ("safetensors", lambda: described(a=([1 << 30], [0, 1 << 30])), "its header claims 1,07"),
        ("safetensors", lambda: described(a=([1 << 30], [0, 64])), "claims the shape"),
        ("safetensors", lambda: described(a=([64], [0, 64]), b=([64], [0, 64])), "overlap"),
        ("safetensors", lambda: struct.pack("<Q", 1 << 40) + b"{}", "claims a header"),
        pytest.param(
            "pt",
            lambda: pt(torch.zeros(1).expand(20000, 20000)),
            "MAX_MEMBER_BYTES",
            marks=needs_pt,
        ),
        pytest.param("pt", hollow_pt, "cannot be decoded", marks=needs_pt),
        pytest.param("pt", lambda: pt(Allocation()), "bytearray, and only tensors", marks=needs_pt),
        pytest.param("pt", lambda: pt(doubled(60)), "MAX_MEMBER_BYTES", marks=needs_pt),
    ],
)
def test_a_huge_claim_is_refused_before_memory_is_taken(field, make, why, caplog, monkeypatch):
    data = make()
    monkeypatch.setenv("WDS_PIPELINE_MAX_MEMBER_BYTES", str(4 << 20))
    why_broken(field, data, caplog)  # a warm-up, so that imports are not measured
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # for Python's and NumPy's memory; the profiler is for torch's
        try:
            assert why in why_broken(field, data, caplog)
            with pytest.raises(wp.BrokenSample):
                wp.size_of({field: data})
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()
    assert all(event.cpu_memory_usage < 1 << 20 for event in profile.events())


def test_collate_refuses_a_huge_claim_too(caplog):
    samples = [{"npy": claiming((4, 8000, 8000))}, {"npy": npy(np.ones(2))}]
    (batch,) = source(samples, wp.batch(2), wp.collate())
    assert batch["__filler__"].tolist() == [True, False] and "its header claims" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", formats("npy", "npz", "safetensors", "pt"))
def test_a_damaged_file_is_decoded_or_counted_as_broken(kind):
    rng, data, samples = random.Random(kind), WRITERS[kind](torch.ones(2, 3, 3)), []
    for _ in range(80):
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        samples += [{kind: bytes(damaged)}, {kind: data}]
    loader = wp.Loader(source(samples, wp.decode_tensors()))
    assert {*keys(loader)} >= {*map(str, range(1, 160, 2))}
    assert assert_balanced(loader)["dropped"]["broken"] > 30


@needs_pt
def test_a_batch_mate_stands_in_for_a_broken_file():
    samples = [{"pt": b"cut"}, {"pt": pt(torch.ones(3))}]
    (batch,) = source(samples, wp.batch(2), wp.decode_tensors(), wp.decode_tensors(), wp.collate())
    assert batch["__filler__"].tolist() == [True, False] and batch["pt"].shape == (2, 3)


@needs_pt
def test_collate_stacks_our_dicts_and_leaves_the_users_alone():
    def collated(*values, **options):
        samples = [{"pt": pt(value), "own": {"a": torch.ones(1)}} for value in values]
        return next(iter(source(samples, wp.decode_tensors(), wp.batch(9), wp.collate(**options))))

    value = {"vae": {"mean": torch.ones(2)}, "caption": "a cat"}
    batch = collated(value, value)
    assert batch["pt"]["vae"]["mean"].shape == (2, 2) and batch["pt"]["caption"] == ["a cat"] * 2
    assert isinstance(batch["own"], list)
    with pytest.raises(wp.PipelineError, match=r"pt has the entries \('other',\) in sample '1'"):
        collated(value, {"other": 1}, value)
    unequal = collated({"text": torch.ones(2)}, {"text": torch.ones(3)}, stack=False)
    assert [len(tensor) for tensor in unequal["pt"]["text"]] == [2, 3]


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ({"a": (5, 7)}, (5, 7)),
        ({"a": (1, 4, 5, 7)}, (5, 7)),
        ({"a": (16, 1, 5, 7)}, (5, 7)),
        ({"a": (1, 16, 3, 5, 7)}, (3, 5, 7)),
        ({"a": (4, 5, 7), "text": (1, 77, 8), "crop": (4,)}, (5, 7)),
        ({"latents": (4, 5, 7), "latents_flipped": (4, 5, 7), "hint": (3, 40, 56)}, (5, 7)),
        ({"a": (4, 5, 7), "b": (4, 6, 6)}, None),
        ({"a": (768,)}, None),
        ({"a": (2, 4, 3, 5, 7)}, None),
    ],
)
def test_the_size_of_an_array(shapes, size):
    sample = {"safetensors": safetensors.torch.save({n: torch.ones(s) for n, s in shapes.items()})}
    if size:
        assert wp.size_of(sample) == size
    else:
        with pytest.raises(wp.PipelineError, match=r"shapes are .*pass a function as size="):
            list(source([sample], wp.bucket(EXACT, 1, size="safetensors")))


def beside_a_photo(kind):
    def members(number, size):
        tensor = torch.full((4, size[0] // 8, size[1] // 8), float(number))
        return {"jpg": image_bytes(*size), f"latent.{kind}": WRITERS[kind](tensor)}

    return members


def addresses(folder, *stages, **options):
    return wds.DataPipeline(wp.shards(folder, passes=1), wp.read_addresses(**options), *stages)


@pytest.mark.parametrize("kind", formats(*WRITERS))
def test_bucket_survey_and_index_agree_on_the_sizes(tmp_path, kind):
    every, field = write_samples(tmp_path, [11, 9], beside_a_photo(kind)), f"latent.{kind}"
    write_index(tmp_path, "--size", field)
    photos = {sample["__key__"]: wp.size_of(sample) for sample in in_order(tmp_path)}
    expected = {key: (height // 8, width // 8) for key, (height, width) in photos.items()}
    indexed = wds.DataPipeline(
        wp.walk_index(tmp_path / "index.json", passes=1), wp.read_addresses()
    )
    chains = [(in_order(tmp_path), field), (addresses(tmp_path), "latent"), (indexed, None)]
    chains += [(in_order(tmp_path).compose(wp.decode_tensors()), field)]
    chains += [(addresses(tmp_path, scan=True), field)] * (kind in ("npy", "safetensors"))
    for chain, size in chains:
        batches = chain.compose(wp.bucket(EXACT, 3, size=size))
        assert {s["__key__"]: s["__bucket__"] for batch in batches for s in batch} == expected
        assert wp.survey(chain, size=size) == wp.survey(in_order(tmp_path), size=field)
    assert {s["__key__"]: wp.size_of(s, "jpg") for s in addresses(tmp_path)} == photos
    assert sorted(expected) == sorted(every) and len(set(expected.values())) == 3


def test_ranks_agree_on_shapes_and_no_latent_leaves_its_bucket(tmp_path):
    """The sample's photo could be cropped to another bucket, but its latent cannot."""
    write_samples(tmp_path, [15] * 4, beside_a_photo("npy"))
    table, samples = wp.Buckets([(4, 4), (3, 6), (6, 3)]), samples_of(tmp_path)
    survey = wp.survey(samples, 60, size="latent.npy")
    bucket = wp.bucket(table, 4, survey, buffer=12, size="latent.npy")
    loaders = ranks(samples.compose(bucket, wp.decode_tensors(), wp.collate()), 2)
    one, other = (take(loader, 40) for loader in loaders)
    for ours, theirs in zip(one, other, strict=True):
        assert ours["latent.npy"].shape == theirs["latent.npy"].shape == (4, 4, *ours["__bucket__"])


def test_latents_of_clips_are_bucketed_by_their_length(tmp_path):
    write_samples(tmp_path, [8], lambda n, _: {"npy": npy(np.ones((16, 3 + n % 2 * 2, 4, 6)))})
    write_index(tmp_path)
    bucket = wp.bucket(EXACT.with_frames([3, 5]), 4, size="npy")
    for chain in (in_order(tmp_path).compose(bucket), addresses(tmp_path, bucket, wp.fetch())):
        shapes = {batch["npy"].shape for batch in chain.compose(wp.decode_tensors(), wp.collate())}
        assert shapes == {(4, 16, 3, 4, 6), (4, 16, 5, 4, 6)}


@pytest.mark.parametrize("kind", ["npy", "safetensors"])
def test_a_survey_and_a_scan_read_only_the_headers_of_large_arrays(tmp_path, kind):
    tensors = {f"note {n}": torch.ones(1) for n in range(200)} | {"a": torch.ones(16, 128, 256)}
    data = npy(tensors["a"].numpy()) if kind == "npy" else safetensors.torch.save(tensors)
    write_samples(tmp_path, [12], lambda number, _: {kind: data[: -1 if number == 3 else None]})
    with Files(tmp_path) as server:
        url = f"{server.url}/000.tar"
        loader = wp.Loader(addresses(url, wp.bucket(EXACT, 20, size=kind), scan=True))
        ((first, *others),) = loader
        assert first["__bucket__"] == (128, 256) and len(others) == 10
        assert loader.stats()["dropped"] == {"broken": 1}
        assert wp.survey(in_order(url), size=kind) == wp.survey(in_order(tmp_path), size=kind)
        assert server.bytes_sent < 12 * len(data) / 2


def test_an_unavailable_size_is_an_error_that_names_the_fix(tmp_path, command):
    write_samples(tmp_path, [3], lambda *found: latent(*found) | {"pt": pt(torch.ones(2, 2))})
    write_index(tmp_path)
    for chain, fix in (
        (addresses(tmp_path, wp.bucket(EXACT, 1, size="pt")), "index --size pt"),
        (addresses(tmp_path, wp.bucket(EXACT, 1)), r"name one of \['latent.npy', 'text.safe"),
        (addresses(tmp_path, wp.decode_tensors()), r"Put fetch\(\) before it"),
    ):
        with pytest.raises(wp.PipelineError, match=fix):
            list(chain)

    sidecar, by_latent = tmp_path / "000.tar.index.json", wp.bucket(EXACT, 1, size="latent.npy")
    older = {n: value for n, value in json.loads(sidecar.read_text()).items() if n != "field_sizes"}
    sidecar.write_text(json.dumps(older | {"shard_tag": older["shard_tag"].partition(" ")[0]}))
    with pytest.raises(wp.PipelineError, match=r"index --size latent\.npy"):
        list(addresses(tmp_path, by_latent))
    write_index(tmp_path)
    assert len(list(addresses(tmp_path, by_latent))) == 3
    assert "No sample has a vae.npy" in command("index", tmp_path, "--size", "vae.npy", status=1)
