"""`Loader`: epochs, steps and checkpoints around the workers."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from pipeline.base.arguments import check_int, check_optional_int, one_of
from pipeline.base.errors import StateError
from pipeline.base.seeds import digest
from pipeline.base.threads import lazy
from pipeline.chain.declarations import STEPS, Decisions
from pipeline.chain.links import Link, decide
from pipeline.chain.position import Position, check_rank_arguments, find_position
from pipeline.chain.process_group import from_first_member
from pipeline.chain.validation import check_chain
from pipeline.checkpoint.resuming import resume
from pipeline.checkpoint.stored import Checkpoint, as_gathered_state, as_text, encode
from pipeline.checkpoint.tracking import RankState, check_resumable
from pipeline.interop.linking import link_up, stages_of
from pipeline.loader.collective import check_group, gathered_state, require_process_group
from pipeline.loader.lightning import TrainingLoader, batches_for_caller
from pipeline.loader.run import Phase, Run
from pipeline.loader.stats import own_seconds, summarize
from pipeline.loader.workers import Workers, checked_options
from pipeline.runtime.context import Environment, open_chain


class Loader:
    """Yields exactly what a chain's last stage yields, and can resume after any batch.

    It runs the chain on torch's DataLoader. Each iteration is a new epoch, unless you give `steps`.
    Without `rank` or `group`, it takes the rank from the default process group or from the launcher
    when it is first used. See docs/distributed.md and docs/resume.md.

    Args:
        data: A `wds.DataPipeline`.
        num_workers: The worker processes of this rank. With 0, the chain runs in this process.
        steps: The number of batches in each iteration. The next iteration continues the stream.
        rank: This process's data-parallel rank.
        world_size: The number of data-parallel ranks. Give it together with `rank`.
        group: The data-parallel process group. If the chain surveys its data, only the group's
            first rank then does so.
        ranks_per_node: The data-parallel ranks on each node, if the launcher does not set that.
        uneven: What to do if ranks run out of data at different steps. `"allow"` lets each end on
            its own, `"stop"` ends all with the shortest, and `"pad"` pads all to the longest.
        allow_unsplit: Whether several readers may all get the same data.
        gather_state: Makes `state_dict()` a collective call, which returns the states of all ranks
            under the same keys on any world size. That state also loads on a different layout.
        options: Options of DataLoader: `pin_memory`, `pin_memory_device`, `prefetch_factor`,
            `persistent_workers`, `timeout`, `worker_init_fn`, `multiprocessing_context` and
            `generator`.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> loader, resumed = wp.Loader(samples, steps=3), wp.Loader(samples, steps=3)
        >>> _ = list(loader)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed) == list(loader)
        True
    """

    def __init__(
        self,
        data: Any,
        num_workers: int = 0,
        steps: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        *,
        ranks_per_node: int | None = None,
        uneven: str = "allow",
        allow_unsplit: bool = False,
        gather_state: bool = False,
        **options: Any,
    ) -> None:
        self._rank, self._world_size = check_rank_arguments(rank, world_size)
        self._links = link_up(stages_of(data))
        self._num_workers = check_int("num_workers", num_workers, minimum=0)
        self._steps = check_optional_int("steps", steps)
        self._group = group
        self._ranks_per_node = check_optional_int("ranks_per_node", ranks_per_node)
        self._uneven = one_of("uneven", uneven, ("allow", "stop", "pad"))
        self._allow_unsplit = allow_unsplit
        self._gather_state = gather_state
        self._options = checked_options(options, self._num_workers)
        self._has_stepped = False  # since the last load
        self._chosen_epoch: int | None = None
        self._has_met_group = False
        self._built_in_worker = get_worker_info() is not None
        if rank is not None:
            self._check(self._find_position())

    def _find_position(self) -> Position:
        position = find_position(self._rank, self._world_size, self._group, self._ranks_per_node)
        return replace(position, workers=max(1, self._num_workers))

    def _check(self, position: Position) -> None:
        is_explicit = self._rank is not None or self._group is not None
        check_chain(
            self._links, position, has_own_rank=is_explicit, allow_unsplit=self._allow_unsplit
        )
        open_chain(self._links, Environment(position, decisions={}))

    @lazy
    def _run(self) -> Run:
        """Made on first use, since the process group may start after the Loader is built."""
        position = self._find_position()
        self._check(position)
        if self._steps is not None and position.world_size > 1:
            self._links = in_one_epoch(self._links)
        workers = Workers(self._links, position, self._num_workers, self._options)
        return Run(self._links, position, workers, self._uneven, has_steps=self._steps is not None)

    def __len__(self) -> int:
        """Returns `steps`. Without it, a Loader has no length."""
        if self._steps is None:
            raise TypeError("A Loader has a length only with steps=")
        return self._steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Yields the batches of one epoch, or of one round of `steps`. A resume gives the rest."""
        run = self._run
        # A subclass may gather the states in its own way.
        gathers = self._gather_state or type(self).state_dict is not Loader.state_dict
        is_enough = gathers or run.position.world_size == 1 or self._links[-1].shares_state
        own = TrainingLoader(self, run, self._iterate, self._steps, is_enough, self._links)
        return batches_for_caller(own)

    def _iterate(self) -> Iterator[Any]:
        run = self._ready_run()
        return self._one_epoch(run) if self._steps is None else self._some_steps(run, self._steps)

    def _ready_run(self) -> Run:
        run = self._run
        if self._group is not None and not self._has_met_group:
            self._check_group()
            decisions = from_first_member(self._decisions, self._group)
            self._has_met_group = True
        else:
            decisions = self._decisions()
        if run.decisions is None:
            run.follow(decisions)
        if self._uneven != "allow" and run.position.world_size > 1:
            require_process_group(f"uneven={self._uneven!r}")
            run.ends_together, run.group = True, self._group
        return run

    def _decisions(self) -> Decisions:
        made = self._run.decisions
        return decide(self._links, self._first_decisions) if made is None else made

    @property
    def _first_decisions(self) -> Decisions:
        return {} if self._steps is None else {STEPS: {}}

    def _check_group(self) -> None:
        run, group = self._run, self._group
        check_group(group, run.position, digest(run.fingerprint), self._links[-1].shares_state)

    def _one_epoch(self, run: Run) -> Generator[Any, None, None]:
        if self._chosen_epoch is not None or self._leaves_epoch:
            run.start_epoch(self._epoch_of_next_loop)
        self._chosen_epoch = None
        yield from run.batches()

    @property
    def _epoch_of_next_loop(self) -> int:
        if self._chosen_epoch is not None:
            return self._chosen_epoch
        return self._run.epoch + 1 if self._leaves_epoch else self._run.epoch

    @property
    def _leaves_epoch(self) -> bool:
        """Whether a new loop would give up the rest of the current epoch."""
        return self._run.phase is Phase.YIELDING or self._run.has_lost_its_place()

    def _some_steps(self, run: Run, steps: int) -> Generator[Any, None, None]:
        done = 0 if self._has_stepped else run.step
        while done < steps:
            batch = run.next_batch((done + 1) % steps)
            self._has_stepped = True
            skipped = run.skipped
            yield batch
            done += 1 + run.skipped - skipped

    def skip(self, n: int) -> None:
        """Passes over the next `n` batches, and goes on exactly as if you had taken them.

        It starts after the last batch that you received. The running loop, or else the next one,
        goes on from there. The batches count towards `steps`, and `stats()` counts their samples as
        dropped, under `"skipped"`. Call it on every rank that must stay in step. It neither fetches
        nor decodes a batch, unless a later stage could then differ. See docs/operating.md#skipping.

        Args:
            n: The number of batches. If the epoch ends first, the rest come from the next one.
        """
        if check_int("n", n, minimum=0) == 0:
            return
        run = self._ready_run()
        if self._chosen_epoch is not None and not run.is_in_loop:
            run.start_epoch(self._chosen_epoch)
            self._chosen_epoch = None
        self._has_stepped = False
        run.skip(n, self._steps)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. Without `steps`, an epoch lasts until its loop has ended."""
        run = self._run
        if self._steps is not None:
            return run.epoch + 1 if run.is_at_end() else run.epoch
        return run.epoch if run.is_in_loop else self._epoch_of_next_loop

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration.

        After a resume, choosing the restored epoch does nothing. With `steps`, it has an effect
        only on a new Loader, since a stream that has begun or was restored always continues.

        Args:
            epoch: The number of the epoch, from 0.
        """
        run = self._run
        epoch = check_int("epoch", epoch, minimum=0)
        if self._steps is not None and not run.is_new:
            return
        self._chosen_epoch = None
        if run.phase is Phase.YIELDING or run.is_in_loop:
            self._chosen_epoch = epoch
        elif epoch != run.epoch:
            run.start_epoch(epoch)

    def stats(self) -> dict[str, Any]:
        """Returns this rank's counts of samples.

        They always balance: `read + repeated = delivered + dropped + held`.

        - `read`, `delivered`, `held`: the samples that were read, that you have received, and that
          are in buffers.
        - `repeated`: the samples that `bucket` repeated, the stand-ins and the padding.
        - `dropped`: `{reason: count}`.
        - `borrowed`: the samples that `sync=` moved to a different bucket.
        - `mean_crop`, `worst_crop`: the mean and the largest share of area that was cropped. If the
          chain does not decode, these are the crops that `bucket` expects.
        - `fill`: the mean share of its `size` that a batch from `batch` uses.
        - `observed`: `{name: mean}` of the values that your own stages have observed.
        - `wrong_size`: the decoded samples whose stated size was wrong.
        - `skipped_shards`: the damaged shards that a handler skipped.
        - `sources`: for each source of a mix, its current `wanted` share, its `delivered` share,
          the `samples` that you have received, those `dropped`, and its completed `passes`.

        After a resume on a different layout, the sums over all ranks go on. See
        docs/operating.md#a-dashboard.
        """
        with self._run.rank_state.up_to_date() as rank_state:
            return summarize(rank_state, self._links, self._run.position)

    def timings(self) -> dict[str, Any]:
        """Returns where the time went, as `{"waiting": seconds, "stages": {name: seconds}}`.

        `waiting` is how long your loop has waited for batches. A stage's time is its own work on
        the batches that you have received, summed over the workers. It excludes the stages before
        it. Both count from when the Loader was built. See docs/troubleshooting.md#my-gpus-wait.
        """
        run = self._run
        return {"waiting": run.waiting, "stages": own_seconds(dict(run.seconds), self._links)}

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as of the last batch that you received, as plain data.

        By default it is this rank's state, and you may take it at any time, even in a signal
        handler or on another thread. With `gather_state=True`, all ranks must call it together.
        """
        if get_worker_info() is not None and not self._built_in_worker:
            raise StateError(
                "state_dict() was called in a worker, whose copy of the Loader is out of date. "
                "Workers inherit signal handlers, so let yours return at once if "
                "torch.utils.data.get_worker_info() is not None."
            )
        check_resumable(self._links)
        if not self._gather_state:
            return encode(self._checkpoint())
        if self._run.position.world_size == 1:
            return as_gathered_state([as_text(self._checkpoint())])
        require_process_group("gather_state=True")
        self._check_group()
        return gathered_state(self._checkpoint, self._links[-1].shares_state, self._group)

    def _checkpoint(self) -> Checkpoint:
        run = self._run
        with run.state_to_save().up_to_date() as rank_state:
            checkpoint = Checkpoint(
                rank=run.position.rank,
                world_size=run.position.world_size,
                ranks_per_node=run.position.ranks_per_node,
                fingerprint=run.fingerprint,
                epoch=rank_state.epoch,
                step=rank_state.step,
                turn=rank_state.turn,
                counts=dict(rank_state.counts),
                readers=rank_state.state_dict(),
                decisions=run.decisions,
                lists=run.lists,
                parked=run.parked,
            )
        check_resumable(self._links, checkpoint.readers)
        return checkpoint

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], strict: bool = True
    ) -> None:
        """Continues after the last batch that was received when the state was taken.

        Args:
            state: What `state_dict()` returned. To resume on a different layout, it must be a
                gathered state, or a list of the states of all ranks.
            strict: With False, the chain may have changed. Each source keeps its place, held
                samples go through the new chain, and the differences are logged.
        """
        check_resumable(self._links)
        run = self._run
        ours = resume(
            state, self._links, run.fingerprint, run.position, strict, self._first_decisions
        )
        step = ours.step if ours.step < (self._steps or 0) else 0
        run.follow(ours.decisions or {})
        run.parked = ours.parked
        run.restore(RankState(ours.readers, ours.counts, ours.epoch, step, ours.turn))
        self._has_stepped = False
        self._chosen_epoch = None

    def close(self) -> None:
        """Stops the workers, as deleting the Loader does. Iterating again starts new ones."""
        if "_run" in self.__dict__:
            self._run.close()

    def __del__(self) -> None:
        with suppress(Exception):  # at exit, torch may already be half gone
            self.close()


def in_one_epoch(links: list[Link]) -> list[Link]:
    """Makes the source endless if the ranks follow a schedule, for a run that counts steps.

    Otherwise each rank would start the next epoch, and so the schedule, when its own data ends.
    """
    if links[0].branches or not any(link.traits.follows_schedule for link in links):
        return links
    return [replace(links[0], is_restarted=True), *links[1:]]
