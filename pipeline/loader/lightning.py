"""Keeps a Loader's stream unbroken under Lightning's Trainer.

Lightning saves the states of its training loaders, but loads them only for some checkpoints, and
forgets them when it asks for new loaders. A callback makes up for that.

The Loader adds that callback when Lightning first iterates over it. An entry point would add it to
every Trainer, or else miss a Trainer that is built before this package is imported.

Lightning's private attributes are read without a default, so that a change to them raises.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from math import inf
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

from pipeline.base.errors import ArgumentError, StateError, log
from pipeline.chain.links import Link, all_links
from pipeline.chain.traits import SAMPLES
from pipeline.checkpoint.stored import Fingerprint
from pipeline.loader.run import Run

_PACKAGES = "lightning.pytorch", "pytorch_lightning"


class TrainingLoader(NamedTuple):
    """A Loader, with what the callback must know of it."""

    loader: Any
    run: Run
    iterate: Callable[[], Iterator[Any]]  # as without Lightning
    steps: int | None
    one_state_is_enough: bool  # whether all ranks can resume from the state of rank 0
    links: list[Link]

    def fixed_orders(self) -> list[tuple[Fingerprint, str]]:
        """Identifies each source that begins alike in every epoch."""
        orders = []
        for link in all_links(self.links):
            if link.traits.fixed_order and not (link.traits.is_stock and _is_shuffled_later(link)):
                orders.append((self.run.fingerprint, link.traits.fixed_order))
        return orders


def _is_shuffled_later(source: Link) -> bool:
    """Whether a stock stage reorders the source's shards, which is how stock chains shuffle."""
    for later in source.later:
        if later.unpacks_tars or later.yields == SAMPLES:
            break
        if later.is_stock and later.reorders:
            return True
    return False


def batches_for_caller(own: TrainingLoader) -> Iterator[Any]:
    """Iterates over a Loader, and joins the Trainer if Lightning trains on it."""
    trainer, package = _calling_trainer()
    if trainer is None:
        return own.iterate()
    combined = trainer.fit_loop._combined_loader
    if combined is None or not any(other is own.loader for other in combined.flattened):
        return _lazily(own)  # it is for validation, or Lightning only checks that it can iterate
    _callback_of(trainer, package).follow(combined, own, trainer.current_epoch)
    return _lazily(own) if own.steps is None else _one_epoch(own, trainer)


def _calling_trainer() -> tuple[Any, str]:
    """Returns the Trainer whose method is running on this thread, if any, and its package."""
    frame: FrameType | None = sys._getframe()
    while frame:
        for package in _PACKAGES:
            if str(frame.f_globals.get("__name__")).startswith(package):
                caller = frame.f_locals.get("self")
                if isinstance(caller, sys.modules[package].Trainer):
                    return caller, package
        frame = frame.f_back
    return None, ""


def _lazily(own: TrainingLoader) -> Iterator[Any]:
    """Starts at the first batch, so that a Loader whose state is yet to come makes no survey."""
    yield from own.iterate()


def _one_epoch(own: TrainingLoader, trainer: Any) -> Iterator[Any]:
    """Offers all the steps even after a resume, since Lightning counts them and ends the epoch."""

    def stream() -> Iterator[Any]:
        while True:
            yield from own.iterate()

    own.run.keeps_previous = True
    for batch in islice(stream(), own.steps):
        # A checkpoint may be saved on an exception or a signal, before the optimizer's step.
        own.run.is_batch_unused = _until_next_step(trainer)
        yield batch


def _until_next_step(trainer: Any) -> Callable[[], bool]:
    """Returns a test of whether Lightning has neither finished a batch nor stepped since now."""
    weak = ref(trainer)  # the Loader may outlive the model
    before = _progress_of(trainer)
    return lambda: weak() is not None and _progress_of(weak()) == before


def _progress_of(trainer: Any) -> tuple[int, int]:
    return trainer.global_step, trainer.fit_loop.epoch_loop.batch_progress.total.processed


class _Hooks:
    """The callback. It has no state of its own, so checkpoints have the same keys without it."""

    def __init__(self) -> None:
        self._combined: Any = None  # Lightning's holder of all the training loaders
        self._ours: list[TrainingLoader] = []
        self._replaced: list[TrainingLoader] = []
        self._orders: list[tuple[Fingerprint, str]] = []  # the fixed ones trained on so far
        self._refusal = ""  # raised in a hook, since Lightning hides errors from `__iter__`

    def follow(self, combined: Any, own: TrainingLoader, epoch: int) -> None:
        """If Lightning has replaced its loaders, lets each new one go on from an old one."""
        if combined is not self._combined:
            self._combined, self._replaced, self._ours = combined, self._ours, []
        if any(known.loader is own.loader for known in self._ours):
            return
        self._ours.append(own)
        old = self._replaced.pop(0) if self._replaced else None
        if old and own.run.is_new and not old.run.is_new:
            self._take_over(old.loader, own, epoch)
        self._orders += [order for order in own.fixed_orders() if order not in self._orders]

    def _take_over(self, old: Any, new: TrainingLoader, epoch: int) -> None:
        """Without this, each call of `train_dataloader` would start the stream again."""
        try:
            new.loader.load_state_dict(old.state_dict(), strict=False)
        except StateError as error:
            if new.steps and any(order in self._orders for order in new.fixed_orders()):
                self._refusal = (
                    "A source has shuffle=False, or is a wds.SimpleShardList, so the new Loader "
                    "would repeat its first batches. Shuffle its shards, or return the same "
                    "Loader for that data from each call of train_dataloader. It cannot go on "
                    f"from the old one: {error}"
                )
            else:
                # This is Lightning's epoch, since the old Loader's may differ between the ranks.
                new.loader.set_epoch(epoch)
                log.warning("The new Loader starts epoch %d, as it cannot go on: %s", epoch, error)
        old.close()

    def _load_saved(self, fit_loop: Any) -> None:
        """Loads the checkpoint's states, if Lightning has left them unused.

        It does so after a whole epoch, and if `estimated_stepping_batches` has made it set up the
        loaders before it had the states.
        """
        states = fit_loop._combined_loader_states_to_load
        if not states:
            return
        stateful = [loader for loader in self._combined.flattened if _is_stateful(loader)]
        if len(states) != len(stateful):
            raise StateError(
                f"The checkpoint has the states of {len(states)} training loader(s), but there are "
                f"now {len(stateful)}. Resume with the same loaders."
            )
        for loader, state in zip(stateful, states, strict=True):
            if any(own.loader is loader for own in self._ours):
                loader.load_state_dict(state)
        fit_loop._combined_loader_states_to_load = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.fit_loop._combined_loader is not self._combined:  # a later fit, on other loaders
            self._combined, self._ours = None, []
            return
        self._load_saved(trainer.fit_loop)
        for own in self._ours:
            if trainer.ckpt_path or (trainer.checkpoint_callbacks and not trainer.fast_dev_run):
                _check_can_resume(own, trainer)
            if trainer.ckpt_path and trainer.global_step and own.run.is_new:
                raise StateError(
                    "The checkpoint gave the Loader no state, so the data would start again. To go "
                    "on with a new order, call set_epoch(n) on the Loader, with an n above 0."
                )

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        refusal, self._refusal = self._refusal, ""
        if refusal:
            raise StateError(refusal)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        # The Trainer keeps its loaders, and the garbage collector waits seconds for each worker.
        for own in self._ours:
            own.loader.close()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["loops"]["fit_loop"]["state_dict"]
        not_yet_loaded = trainer.fit_loop._combined_loader_states_to_load
        if self._ours and not_yet_loaded:
            saved["combined_loader"] = not_yet_loaded
        elif self._ours and trainer.fit_loop._combined_loader is None:  # as after `trainer.test`
            saved["combined_loader"] = self._combined._state_dicts()


@cache
def _callback_class(package: str) -> type[_Hooks]:
    return type("LoaderResume", (_Hooks, sys.modules[package].Callback), {"__module__": __name__})


def _callback_of(trainer: Any, package: str) -> _Hooks:
    for callback in trainer.callbacks:
        if isinstance(callback, _Hooks):
            return callback
    added = _callback_class(package)()
    # It goes first, so that users' hooks see a Loader that has its state. Only the Tuner's own
    # callback must stay first. The list is a new one, as Lightning may be going through the old.
    others = trainer.callbacks
    at = sum(type(other).__module__.startswith(f"{package}.tuner.") for other in others)
    trainer.callbacks = [*others[:at], added, *others[at:]]
    return added


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _check_can_resume(own: TrainingLoader, trainer: Any) -> None:
    """Raises at the start of a run, and not weeks later when it has to resume."""
    if own.steps is None or trainer.num_training_batches == inf:
        raise ArgumentError(
            "Lightning's checkpoints would miss a batch, since it fetches ahead unless every "
            "training loader has a length. Pass Loader(steps=) with the batches of one epoch, or "
            "Trainer(enable_checkpointing=False)."
        )
    if not own.one_state_is_enough:
        raise ArgumentError(
            "Lightning saves only the state of rank 0, from which the other ranks cannot resume. "
            "Pass Loader(gather_state=True), or Trainer(enable_checkpointing=False)."
        )
