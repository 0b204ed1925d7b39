"""The group `job`. The sides alternate in short rounds, so that load affects all of them alike."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from benchmarks.timing import Row
from benchmarks.workers.process import Trainer
from benchmarks.workers.sides import SIDES
from benchmarks.workers.works import ROUNDS, WORKS


def job(rows=WORKS, sides=SIDES, rounds=ROUNDS, with_psnr=True):
    installed = [side for side in sides if SIDES[side].is_installed()]
    for row in rows:
        yield from _compared(row, [s for s in installed if SIDES[s].does(row)], rounds, with_psnr)
    for side in sides:
        if side not in installed:
            yield Row(f"Whole job, against {SIDES[side].title}", "", "not installed")


def _compared(row, sides, rounds, with_psnr):
    def prepare(side):
        has_psnr = with_psnr and SIDES[side].has_pixels
        psnrs = trainers[side].ask("psnr") if has_psnr else None
        trainers[side].warm_up()
        return psnrs

    WORKS[row].urls()  # writes the shards now, before several processes need them
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        trainers = {side: stack.enter_context(Trainer(side, row)) for side in sides}
        psnrs = dict(zip(sides, pool.map(prepare, sides), strict=True))
        turns = [{s: trainers[s].round().ms_per_image for s in sides} for _ in range(rounds)]
    for side in sides:
        detail = f"{median(turn[side] for turn in turns):.2f} ms an image"
        if values := psnrs[side]:
            detail += f"; PSNR lowest {min(values):.1f} dB, median {median(values):.1f} dB"
        if side == sides[0]:
            yield Row(f"{WORKS[row].title}: {SIDES[side].title}", "", detail)
        else:
            ratio = median(turn[side] / turn[sides[0]] for turn in turns)
            yield Row(f"The same, against {SIDES[side].title}", f"{ratio:.2f}x", detail)
