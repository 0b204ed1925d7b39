"""Uses every option that communicates, beside what else a job does with its process groups.

Arguments: the output folder, and the name of one of the functions below. The folder must hold
shards of 6, 2, 5 and 3 samples in `data`.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from threading import Event
from unittest.mock import patch

import psutil
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import pipeline as wp
from tests.programs import finish
from tests.support.data import keys, samples_of, take

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
SAMPLES = samples_of(FOLDER / "data", passes=1, shuffle=False)
MINUTE = timedelta(minutes=1)  # so that a deadlock ends


def everything(group):
    """Returns what this rank gets from each of the calls that communicate."""
    loader = wp.Loader(SAMPLES, group=group, uneven="pad", gather_state=True)
    return {
        "surveyed": wp.survey(SAMPLES, group=group) == wp.survey(SAMPLES),
        "keys": keys(loader),
        "states": len(loader.state_dict()["ranks"].split()),
    }


def error_of(call, *arguments):
    try:
        call(*arguments)
    except RuntimeError as error:
        return str(error)


def watching_gloo():
    return patch("torch.distributed.ProcessGroupGloo", wraps=dist.ProcessGroupGloo)


class WaitingWriter(dcp.FileSystemWriter):
    """Holds a save back just before its first collective."""

    go = Event()

    def prepare_local_plan(self, plan):
        self.go.wait()
        return super().prepare_local_plan(plan)


def async_save():
    """The save's first collective comes before the Loader's on rank 0, and after them on rank 1."""
    dist.init_process_group("gloo", timeout=MINUTE)
    world = dist.group.WORLD
    loader = wp.Loader(SAMPLES, uneven="stop", gather_state=True)
    batches = iter(loader)
    take(batches, 2)
    calls = world._get_sequence_number_for_group()
    saving = dcp.async_save({"loader": loader}, storage_writer=WaitingWriter(FOLDER / "saved"))
    if RANK == 0:
        WaitingWriter.go.set()
        while world._get_sequence_number_for_group() == calls:
            time.sleep(0.001)
    results = {"rest": keys(batches), "beside": everything(world)}
    WaitingWriter.go.set()
    saving.result()

    resumed = wp.Loader(SAMPLES, uneven="stop", gather_state=True)
    dcp.load({"loader": resumed}, checkpoint_id=FOLDER / "saved")
    return results | {"resumed": keys(resumed)}


def subgroups():
    dist.init_process_group("cuda:gloo", timeout=MINUTE)  # like NCCL, it has nothing for the CPU
    dist.new_group([0])
    trio = dist.new_group([0, 1, 3], timeout=MINUTE)
    results = {}
    if RANK != 2:
        results["trio"] = everything(trio)
    results["world"] = everything(dist.group.WORLD)

    # torch names a group by how many the job has made, or by how many this process is in.
    later = dist.new_group(backend="gloo", timeout=MINUTE)
    results["names"] = [later.group_name, len(dist.distributed_c10d._world.pg_names)]
    dist.barrier(later)
    return results


def mesh():
    dist.init_process_group("gloo", timeout=MINUTE)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    return everything(grid.get_group("data"))


def unsorted():
    dist.init_process_group("cuda:gloo", timeout=MINUTE)
    return everything(dist.new_group([2, 0, 1], timeout=MINUTE, sort_ranks=False))


def two_loaders():
    dist.init_process_group("gloo", timeout=MINUTE)
    train = wp.Loader(SAMPLES, uneven="stop", gather_state=True)
    validation = wp.Loader(SAMPLES, uneven="pad")
    results = {"in turn": [len(keys(validation)) for _ in train]}

    # As when a thread prefetches for training. The ranks reach the three calls in opposite orders.
    calls = {
        "train": lambda: len(keys(train)),
        "validation": lambda: len(keys(validation)),
        "state": lambda: len(wp.Loader(SAMPLES, gather_state=True).state_dict()["ranks"].split()),
    }
    with ThreadPoolExecutor(3) as pool:
        running = {name: pool.submit(calls[name]) for name in sorted(calls, reverse=RANK == 1)}
    return results | {name: future.result() for name, future in running.items()}


def timeouts():
    dist.init_process_group("cuda:gloo", timeout=timedelta(hours=3))
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # this wraps the group's backend
    longer = dist.new_group(timeout=timedelta(hours=5))
    dist.set_debug_level(dist.DebugLevel.OFF)
    everyone = dist.new_group(backend="gloo")
    short = [dist.new_group(pair, timeout=timedelta(seconds=4)) for pair in ([0, 1], [2, 3])]

    results = {"hours": []}
    for group in (dist.group.WORLD, longer):
        with watching_gloo() as gloo:
            everything(group)
        results["hours"] += [call.args[-1] / timedelta(hours=1) for call in gloo.call_args_list]

    # Rank 1 never comes, and rank 3 stays away after its first batch.
    batches = wp.Loader(SAMPLES, group=short[RANK // 2], uneven="stop")
    if RANK >= 2:
        batches = iter(batches)
        next(batches)
    if RANK in (0, 2):
        results["error"] = error_of(list, batches)
    dist.barrier(everyone)
    return results


class Unconnected(dist.ProcessGroup):
    """A backend that cannot communicate. Like NCCL, it starts without waiting for other ranks."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def getBackendName(self):
        return "unconnected"


def start_unconnected(**options):
    if not hasattr(dist.Backend, "UNCONNECTED"):
        dist.Backend.register_backend("unconnected", Unconnected, devices=["cuda"])
    dist.init_process_group("unconnected", **options)


def again():
    """Starts the job again and again on one store, which keeps what the earlier starts wrote."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, 2, is_master=RANK == 0)
    loader = wp.Loader(SAMPLES, uneven="stop")
    results = {"steps": [], "uses": [], "errors": [], "threads": []}
    for attempt, (first, is_alone) in enumerate(
        [(0, False), (1, False), (0, True), (1, False), (1, True), (0, False)]
    ):
        start_unconnected(store=store, rank=RANK, world_size=2)
        store.set_timeout(timedelta(seconds=0.05) if is_alone else MINUTE)
        if is_alone:
            if first == RANK:
                results["errors"].append(error_of(list, loader))
        else:
            if first == RANK:
                store.set(f"started {attempt}", "")
            store.wait([f"started {attempt}"])
            with watching_gloo() as gloo:
                results["steps"].append(len(keys(loader)))
            results["uses"].append(gloo.call_args.args[0].add(f"uses on {RANK}", 1))
        dist.destroy_process_group()
        results["threads"].append(psutil.Process().num_threads())
        store.set(f"ended {attempt} {RANK}", "")
        store.wait([f"ended {attempt} {rank}" for rank in (0, 1)], MINUTE)
    start_unconnected(store=store, rank=RANK, world_size=2)
    return results | {"last": everything(dist.group.WORLD)}


def restarted():
    """Fails once under torchrun. Then it exits straight after a call, and destroys nothing."""
    start_unconnected(timeout=MINUTE)
    steps = len(keys(wp.Loader(SAMPLES, uneven="stop")))
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if attempt == "1":
        (FOLDER / f"{RANK}.json").write_text(str(steps))
    wp.Loader(SAMPLES, gather_state=True).state_dict()
    sys.exit(attempt == "0")


if __name__ == "__main__":
    finish(globals()[sys.argv[2]]())
