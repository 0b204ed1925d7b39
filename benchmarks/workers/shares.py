"""The group `profile`: where the CPU time of our worker and trainer goes."""

from benchmarks.timing import Row
from benchmarks.workers.process import Cost, Trainer
from benchmarks.workers.works import ROUNDS, WORKS


def profile(rows=WORKS, rounds=ROUNDS):
    for row in rows:
        WORKS[row].urls()
        with Trainer("ours", row) as trainer:
            trainer.ask("install timers")
            trainer.warm_up()
            before = trainer.ask("read timers")
            costs = [trainer.round() for _ in range(rounds)]
            after = trainer.ask("read timers")
        cost = Cost(*map(sum, zip(*costs, strict=True)))
        parts = {name: after[name] - before[name] for name in after}
        parts |= {"rest of the worker": cost.worker - sum(parts.values()), "trainer": cost.trainer}
        total = cost.worker + cost.trainer
        shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in parts.items())
        yield Row(f"Our time, {WORKS[row].title}", f"{cost.ms_per_image:.2f} ms an image", shares)
