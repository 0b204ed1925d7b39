"""Runs Python programs in other processes, alone or as the ranks of a job.

Importing torch takes seconds, so `python` and `run_ranks` fork from a server that has done so.
Such a process has the server's modules and hash seed, and skips the interpreter's shutdown. Where
one of those matters, use `new_python` or `start`.
"""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing import connection, forkserver
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]


def environment(**variables):
    return (
        os.environ
        | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        | variables
    )


def python(*arguments, cwd=ROOT, **variables):
    """Runs `-c CODE`, `-m MODULE` or a script, asserts that it succeeds, and returns its stdout.

    It gets a new interpreter if it looks at `sys.modules`, or is given one of Python's variables.
    """
    sees_imports = any("sys.modules" in str(argument) for argument in arguments)
    if sees_imports or any(name.startswith("PYTHON") for name in variables):
        return new_python(*arguments, cwd=cwd, **variables)
    (printed,) = _run_forked(arguments, cwd, [environment(**variables)])
    return printed


def new_python(*arguments, cwd=ROOT, **variables):
    """Like `python`, but always in a new interpreter."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def start(*arguments, **options):
    """Starts a new interpreter, and returns its `Popen`."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment(), text=True, **options)


def run_ranks(program, folder, *arguments, ranks=2, cwd=ROOT, **variables):
    """Runs a module of tests/programs on each rank, with the variables that torchrun would set.

    Returns each rank's results, which the program writes to `folder`.
    """
    job = environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), **variables)
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    job |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    environments = [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    _run_forked(["-m", f"tests.programs.{program}", folder, *arguments], cwd, environments)
    return results_in(Path(cwd, folder), ranks)


def results_in(folder, ranks):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def torchrun(*program, ranks=2, nodes=1, node=0, port=None):
    """Returns the arguments for `python` that run a program under torchrun, on loopback."""
    options = f"--nproc-per-node {ranks} --nnodes {nodes} --node-rank {node}"
    options += " --master-addr 127.0.0.1 --local-addr 127.0.0.1"
    options += f" --master-port {port or free_port()}"
    return ["-m", "torch.distributed.run", *options.split(), *program]


def _run_forked(arguments, cwd, environments):
    """Runs the program once in each environment, all at the same time. Returns each stdout."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    with patch.dict(os.environ, environment()):
        forkserver.ensure_running()

    arguments = [str(argument) for argument in arguments]
    with ExitStack() as stack:
        outputs = []
        running = {}
        for variables in environments:
            output = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            outputs.append(output)
            process = context.Process(target=_main, args=(arguments, cwd, variables, output))
            process.start()
            stack.callback(_stop, process)  # when a rank fails, the others would wait for it
            running[process.sentinel] = process, output
        while running:
            for sentinel in connection.wait(list(running)):
                process, output = running.pop(sentinel)
                process.join()
                errors = (output / "stderr").read_text(errors="replace")
                assert process.exitcode == 0, f"status {process.exitcode}: {errors[-4000:]}"
        return [(output / "stdout").read_text() for output in outputs]


def _stop(process):
    process.kill()
    process.join()
    process.close()


def _main(arguments, cwd, variables, output):
    """Does in a forked process what `python ARGUMENTS` does."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with open(output / name, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # so that it follows TMPDIR
    multiprocessing.set_start_method(None, force=True)  # or its workers would use a forkserver

    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(arguments[1], vars(main))
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")
