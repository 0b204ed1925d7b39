"""New interpreters give the orders that release 0.1 stored, whatever their hash seeds."""

import json

from tests.support import golden
from tests.support.chains import chains
from tests.support.data import in_order, keys
from tests.support.golden import HERE, layout, trace
from tests.support.processes import new_python
from tests.support.stored_runs import GOLDEN, stored

CROPPED_TOO_MUCH = "sync"  # its order has been corrected since it was stored
ONE_RANK = """
import json, sys
from tests.support.data import keys, ranks
from tests.support.golden import HERE, chains, layout, trace
rank, built, finite = int(sys.argv[1]), chains(HERE), chains(HERE, passes=1)
orders = {name: [*map(trace, layout(built[name])[rank])] for name in sys.argv[2:]}
print(json.dumps([orders, keys(ranks(finite["mix of samples"], 2)[rank])]))
"""


def test_new_processes_agree_whatever_their_hash_seeds(tmp_path, monkeypatch):
    golden.unpack(GOLDEN, tmp_path)
    monkeypatch.chdir(tmp_path)
    runs = stored("runs.json")
    shares = []
    names = list(runs)
    for rank in (0, 1):
        orders, share = json.loads(
            new_python("-c", ONE_RANK, rank, *names, cwd=tmp_path, PYTHONHASHSEED=str(rank + 1))
        )
        expected = {name: runs[name]["orders"][rank] for name in names}
        expected[CROPPED_TOO_MUCH] = list(map(trace, layout(chains(HERE)[CROPPED_TOO_MUCH])[rank]))
        assert orders == expected
        shares += share
    assert sorted(shares) == sorted(keys(in_order([tmp_path / "a", tmp_path / "b"])))
