"""`Loader(gather_state=True)`, on real ranks and through torch.distributed.checkpoint."""

import json
import re
from collections import Counter

import pytest

import pipeline as wp
from tests.programs.gathered_states import STEPS, jobs, resumed
from tests.support.data import keys, ranks, samples_of, take, write_index, write_shards
from tests.support.processes import run_ranks


def launch(folder, action, world_size):
    return run_ranks("gathered_states", folder, action, ranks=world_size)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_save_and_two_or_three_or_one_load(tmp_path):
    """Starting ranks is slow, so this one test makes all the checks that need them."""
    every = write_shards(tmp_path / "data", [9, 14, 0, 5, 12, 8])
    write_index(tmp_path / "data")
    two, three = launch(tmp_path, "save", 2), launch(tmp_path, "load", 3)
    one = [{name: resumed(data, tmp_path / name) for name, data in jobs(tmp_path).items()}]

    for name in ("early", "late"):
        assert two[0][name]["state"] == two[1][name]["state"]
        assert two[0][name]["state"].keys() == two[0]["alone"].keys()
        assert all(rank[name]["resumed"] == rank[name]["unbroken"] for rank in two)

    seen = Counter(key for rank in two for key in rank["early"]["seen"])
    for layout in (three, one):
        rest = Counter(key for rank in layout for batch in rank["early"]["rest"] for key in batch)
        assert seen + rest == Counter(every * 2)

    for layout in (three, one):  # stand-ins depend on the slices, so compare with the same layout
        unbroken = [list(loader)[STEPS:] for loader in ranks(jobs(tmp_path)["late"], len(layout))]
        assert [rank["late"]["rest"] for rank in layout] == [[*map(keys, own)] for own in unbroken]
        assert len(unbroken[0]) == 5
    assert two[0]["late"]["resumed"]["stats"] != two[1]["late"]["resumed"]["stats"]
    first, second = two[0]["late"]["state"]["ranks"].split()
    assert len(second) < len(first) * 0.6, "the late split's buffers should be stored once"

    assert two[0]["unsavable"] == two[1]["unsavable"]
    assert re.search("Process 1 of the group cannot save.*shuffle.*address", two[0]["unsavable"])
    assert all("The chain must be the same on all ranks" in rank["other chain"] for rank in two)

    assert all(process["peers"] == three[0]["group"] == three[2]["group"] for process in three)
    assert all("Two processes have rank 0" in process["peers apart"] for process in three)
    for loader in ranks(jobs(tmp_path)["early"], 2):
        expected = keys(list(loader)[STEPS:])
        loader.load_state_dict(three[0]["peers"])
        assert keys(loader) == expected


def test_the_state_of_one_rank_loads_on_a_different_layout(folder, all_keys):
    data = samples_of(folder, wp.shuffle(8), passes=1)
    seen = keys(take(loader := wp.Loader(data, gather_state=True), 5))
    for new in ranks(data, 2, num_workers=2):
        new.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        seen += keys(new)
    assert sorted(seen) == sorted(all_keys)


def test_several_ranks_need_a_process_group(folder):
    loader = wp.Loader(samples_of(folder), rank=0, world_size=2, gather_state=True)
    with pytest.raises(wp.PipelineError, match="gather_state=True needs a process group"):
        loader.state_dict()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-5], "rank_0 is damaged: its checksum"),
        (lambda text: f"{text} {text}", "rank_1 is damaged"),
        (lambda text: "", "Found no rank's state"),
        (lambda text: None, "rank_0 is damaged"),
    ],
)
def test_a_damaged_gathered_state_is_refused(folder, damage, message):
    loader = wp.Loader(samples_of(folder), gather_state=True)
    state = loader.state_dict()
    with pytest.raises(wp.PipelineError, match=message):
        loader.load_state_dict(state | {"ranks": damage(state["ranks"])})
