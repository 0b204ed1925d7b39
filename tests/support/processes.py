"""Starts Python programs as subprocesses, alone or under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.s3 import free_port

ROOT = Path(__file__).parents[2]


def environment(**variables):
    return (
        os.environ
        | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        | variables
    )


def python(*arguments, cwd=ROOT, **variables):
    """Runs Python with these arguments, asserts that it succeeds, and returns its stdout."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def torchrun(*program, ranks=2, nodes=1, node=0, port=None):
    """Returns the arguments for `python` that run a program under torchrun, on loopback."""
    return [
        *("-m", "torch.distributed.run", "--nproc-per-node", ranks, "--nnodes", nodes),
        *("--node-rank", node, "--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"),
        *("--master-port", port or free_port(), *program),
    ]


def start(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment(), text=True, **options)
