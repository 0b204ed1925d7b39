"""torchdata's StatefulDataLoader would resume in the wrong epoch, so it is refused."""

import traceback

import pytest
import webdataset as wds
from torch.utils.data import IterableDataset

import pipeline as wp
from tests.support.data import keys, samples_of

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def samples():
    return ({"__key__": str(number)} for number in range(9))


class Shuffled(IterableDataset):
    def __iter__(self):
        return wp.shuffle(4)(samples())


class WithItsOwnState(Shuffled):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset",
    [samples_of, lambda _: wds.DataPipeline(samples, wp.shuffle(4)), lambda _: Shuffled()],
    ids=["our source", "a stock source", "a stage that is called directly"],
)
def test_it_is_refused_before_the_first_batch(folder, dataset, workers):
    with pytest.raises(wp.PipelineError, match=r"StatefulDataLoader.*Use wp\.Loader") as caught:
        next(iter(StatefulDataLoader(dataset(folder), batch_size=None, num_workers=workers)))
    traceback.clear_frames(caught.tb)  # which stops the workers


def test_a_dataset_with_a_state_of_its_own_may_use_the_stages():
    assert sorted(keys(StatefulDataLoader(WithItsOwnState(), batch_size=None))) == keys(samples())
