"""Programs that the tests start as processes. Under torchrun, each rank writes a JSON result."""

import json
import os
import sys
from pathlib import Path


def write_results(results):
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(results))
