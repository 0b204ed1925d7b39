"""Programs that the tests start as processes. In a job, each rank writes a JSON result."""

import json
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist


def finish(results):
    """Writes this rank's results, and ends the process group."""
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    # gloo's thread needs the GIL to free the tensors of its last call. torch 2.4 holds the GIL
    # while it destroys a group, and deadlocks unless that thread has had its turn.
    time.sleep(0.1)
    dist.destroy_process_group()
