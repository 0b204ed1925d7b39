"""No error, warning or log entry grows with the data that it quotes."""

import base64
import pickle

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.cli.main import main
from tests.support.data import TABLE
from tests.support.layouts import jpeg, jsonl, write_files

MANY_COLUMNS = {f"column {number}": number for number in range(5000)}


def records(path, *stages, fields=None):
    return wds.DataPipeline(wp.shards(path, passes=1), wp.split(), wp.read_records(fields), *stages)


@pytest.mark.parametrize("prefix", ["", "data:image/jpeg;base64,"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_an_image_in_base64_is_not_taken_for_a_path(tmp_path, capsys, prefix, encode):
    cell = prefix + encode(jpeg(0) + bytes(100_000)).decode()
    path = write_files(tmp_path, {"a.tsv": f"image\tcaption\n{cell}\ta cat\n"}) / "a.tsv"
    with pytest.raises(wp.PipelineError, match=r"a\.tsv has a file in base64") as caught:
        list(records(path, wp.fetch("image")))
    assert len(str(caught.value)) < 400
    assert main(["pack", str(path), str(tmp_path / "packed")]) == 1
    assert "has a file in base64" in capsys.readouterr().err

    def decoded(sample, rng):
        return sample | {"image": base64.urlsafe_b64decode(sample["image"].removeprefix(prefix))}

    (sample,) = records(path, wp.map_samples(decoded), wp.decode_images())
    assert sample["image"].shape[0] == 3


@pytest.mark.parametrize(
    ("record", "stages", "start", "end"),
    [
        ({"width": "9x" * 50_000}, [], "width must be a whole number", "9x'"),
        ({"width": "so wide " * 50_000}, [], "width must be a whole number", "wide '"),
        ({"path": "x" * 50_000 + ".jpg"}, [wp.fetch("path")], "xxx", "a.jsonl)"),
        (MANY_COLUMNS, [wp.bucket(TABLE, 1)], "Found no size", "skip_unsized=True."),
    ],
    ids=["word", "prose", "path", "columns"],
)
def test_an_error_keeps_its_cause_and_its_cure(tmp_path, record, stages, start, end):
    write_files(tmp_path, {"a.jsonl": jsonl(record)})
    with pytest.raises(wp.PipelineError, match=start) as caught:
        list(records(tmp_path, *stages))
    message = str(caught.value)
    assert len(message) <= 1500 and message.endswith(end)
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


def test_warnings_log_entries_and_notes_are_short_too(tmp_path, caplog):
    write_files(tmp_path, {"a.jsonl": jsonl(MANY_COLUMNS)})

    def broken(sample, rng):
        raise wp.BrokenSample(ValueError(sample))

    with pytest.warns(UserWarning, match="yielded no sample") as warned:
        list(records(tmp_path, wp.map_samples(lambda sample, rng: None)))
    list(records(tmp_path, wp.map_samples(broken)))
    with pytest.raises(ZeroDivisionError) as caught:
        list(records(tmp_path, wp.map_samples(lambda sample, rng: 1 / 0)))
    note = "".join(getattr(caught.value, "__notes__", caught.value.args))
    for message in (str(warned[0].message), caplog.messages[0], note):
        assert "column 0" in message and len(message) <= 1500
