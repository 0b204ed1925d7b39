"""Training under Lightning. Importing it is slow, so these are system tests."""

from datetime import timedelta
from importlib import import_module
from itertools import count
from multiprocessing import active_children

import pytest
import torch
import webdataset as wds

pytest.importorskip("lightning")

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.data import (
    TABLE,
    assert_balanced,
    keys,
    samples_of,
    take,
    write_index,
    write_shards,
)
from tests.support.lightning_jobs import QUIET, STEPS, chain, model_of, stream
from tests.support.processes import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
BY_EPOCHS = {"max_epochs": 2}, {"max_epochs": 4}
BY_STEPS = {"max_steps": 8}, {"max_steps": 14}
TO_MID_EPOCH = {"max_steps": 6}, {"max_steps": 14}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    """Finite data of 7 batches, so that its epochs are not Lightning's."""
    write_shards(tmp_path / "few", [5, 6, 3])
    return chain(tmp_path / "few", passes=1)


def documented(data, **options):
    return model_of(lambda _: wp.Loader(data, steps=STEPS, gather_state=True), **options)


def fit(model, checkpoint=None, loaders=None, **options):
    trainer = Trainer(**QUIET, **options)
    trainer.fit(model, loaders, ckpt_path=checkpoint)
    return trainer


def resumed(model, checkpoint, **options):
    fit(model, checkpoint, enable_checkpointing=False, **options)
    return model.seen


def saved_in(folder):
    found = sorted(folder.glob("**/*.ckpt"))
    assert found
    return found


def test_lightning_moves_uncollated_batches(folder):
    (batch,) = take(wp.Loader(samples_of(folder, wp.bucket(TABLE, 2), wp.decode_images())), 1)
    moved = move_data_to_device(batch, torch.device("meta"))
    assert moved[0]["image"].is_meta and moved[0]["__address__"] == batch[0]["__address__"]


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("limits", [BY_EPOCHS, BY_STEPS, TO_MID_EPOCH])
def test_the_default_checkpoint_resumes_with_the_next_batch(data, tmp_path, limits, estimates):
    fit(documented(data, estimates=estimates), **limits[0])
    (checkpoint,) = saved_in(tmp_path)
    seen = resumed(documented(data, estimates=estimates), checkpoint, **limits[1])
    assert seen == stream(data, limits[1].get("max_steps", 16))


# Each row has the options of ModelCheckpoint and of Trainer, and whether the model validates.
SAVING = {
    "steps": ({"every_n_train_steps": 2}, {}, False),
    "epochs": ({"every_n_epochs": 2, "save_last": True}, {}, False),
    "time": ({"train_time_interval": timedelta(0)}, {"accumulate_grad_batches": 3}, False),
    "best": ({"monitor": "score", "save_on_train_epoch_end": True}, {}, True),
    "validated": ({"monitor": "score", "save_on_train_epoch_end": False}, {}, True),
    "often validated": ({"monitor": "score"}, {"val_check_interval": 2}, True),
    "short epochs": ({}, {"limit_train_batches": 3}, False),
    "reloaded": ({"every_n_train_steps": 2}, {"reload_dataloaders_every_n_epochs": 1}, False),
    "reloaded at the end": ({}, {"reload_dataloaders_every_n_epochs": 1}, False),
}
WAYS = [(BY_EPOCHS, True), (BY_STEPS, False)]
if LONG:
    WAYS += [(BY_EPOCHS, False), (BY_STEPS, True)]


@pytest.mark.parametrize(("limits", "estimates"), WAYS)
@pytest.mark.parametrize("name", SAVING)
def test_every_model_checkpoint_resumes(data, tmp_path, name, limits, estimates):
    saving, options, validates = SAVING[name]

    def model():
        return documented(data, estimates=estimates, validates=validates)

    fit(model(), callbacks=[ModelCheckpoint(save_top_k=-1, **saving)], **options, **limits[0])
    for checkpoint in saved_in(tmp_path)[-3:]:
        seen = resumed(model(), checkpoint, **options, **limits[1])
        assert len(seen) > len(torch.load(checkpoint)["seen"])
        assert seen == stream(data, len(seen)), checkpoint.name
        if "max_epochs" in limits[1]:
            assert len(seen) == 4 * options.get("limit_train_batches", STEPS)


def test_a_checkpoint_that_any_hook_saves_resumes(data, tmp_path):
    numbers = count()

    def save(trainer, *_):
        if trainer.global_step == STEPS:
            trainer.save_checkpoint(f"{next(numbers)}.ckpt")

    hooks = ["epoch_start", "batch_start", "batch_end", "epoch_end"]
    saving = LambdaCallback(**{f"on_train_{hook}": save for hook in hooks})
    fit(documented(data), callbacks=[saving], enable_checkpointing=False, max_epochs=2)
    assert len(saved_in(tmp_path)) == len(hooks)
    for checkpoint in saved_in(tmp_path):
        assert resumed(documented(data), checkpoint, max_steps=9) == stream(data, 9)


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_train_batch_start"])
@pytest.mark.parametrize("done", [1, STEPS, 7])  # in an epoch, after Lightning's, after the data's
def test_the_batch_that_an_exception_interrupts_comes_again(data, tmp_path, hook, done):
    model = documented(data)

    def fail(batch, *_):
        if model.global_step == done:
            assert model.trainer.train_dataloader.stats()["delivered"] == 2 * (done + 1)
            raise MemoryError
        return batch

    setattr(model, hook, fail)
    saving = ModelCheckpoint(save_on_exception=True, every_n_epochs=0)
    with pytest.raises(MemoryError):
        fit(model, callbacks=[saving], max_epochs=3)
    (checkpoint,) = saved_in(tmp_path)
    model = documented(data)
    assert resumed(model, checkpoint, max_steps=10) == stream(data, 10)
    assert assert_balanced(model.trainer.train_dataloader)["delivered"] == 20


def test_a_save_in_the_training_step_after_the_optimizers_step_counts_its_batch(data):
    model = documented(data)
    model.automatic_optimization = False
    loss_of = model.training_step

    def training_step(batch):
        model.manual_backward(loss_of(batch))
        model.optimizers().step()
        model.trainer.save_checkpoint("by_hand.ckpt")

    model.training_step = training_step
    fit(model, max_steps=2)
    model = documented(data)
    seen = resumed(model, "by_hand.ckpt", max_epochs=2)
    assert len(seen) > 2 and seen == stream(data, len(seen))


@pytest.mark.parametrize("estimates", [False, True])
def test_a_run_with_nothing_left_to_do_passes_the_state_on(data, estimates):
    fit(documented(data), max_epochs=2).save_checkpoint("first.ckpt")
    idle = fit(documented(data, estimates=estimates), "first.ckpt", max_epochs=2)
    idle.save_checkpoint("second.ckpt")
    assert resumed(documented(data), "second.ckpt", max_epochs=3) == stream(data, 12)


def test_a_checkpoint_from_after_an_evaluation_resumes(data):
    model = documented(data, validates=True)
    trainer = fit(model, max_epochs=2)
    trainer.validate(model, verbose=False)
    trainer.save_checkpoint("evaluated.ckpt")
    assert resumed(documented(data), "evaluated.ckpt", max_epochs=3) == stream(data, 12)


def test_a_refused_state_is_not_overwritten(data):
    fit(documented(data), max_epochs=1).save_checkpoint("on_exception.ckpt")
    changed = documented(data.compose(wp.shuffle(2)), estimates=True)
    with pytest.raises(wp.PipelineError, match="different chain"):
        fit(changed, callbacks=[OnExceptionCheckpoint(".")], max_epochs=2)
    assert resumed(documented(data), "on_exception.ckpt", max_epochs=2) == stream(data, 8)


def test_a_checkpoint_without_the_loaders_state_needs_a_new_epoch(data):
    fit(model_of(lambda _: iter([[{"__key__": "other"}]])), max_epochs=1).save_checkpoint("a.ckpt")
    with pytest.raises(wp.PipelineError, match=r"no state.*set_epoch"):
        resumed(documented(data), "a.ckpt", max_epochs=2)
    loader = wp.Loader(data, steps=STEPS)
    loader.set_epoch(1)
    seen = resumed(model_of(None), "a.ckpt", loaders=loader, max_epochs=2)
    assert seen[1:] == stream(data, 7 + STEPS)[7:]


@pytest.mark.parametrize("limits", [BY_EPOCHS, BY_STEPS])
def test_a_subclass_may_allow_a_changed_chain(data, tmp_path, limits):
    class Lenient(wp.Loader):
        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    fit(documented(data), **limits[0])
    changed = data.compose(wp.map_samples(lambda sample, _: sample))
    model = model_of(lambda _: Lenient(changed, steps=STEPS))
    seen = resumed(model, saved_in(tmp_path)[0], **limits[1])
    assert len(seen) > 8 and seen == stream(data, len(seen))


def test_weights_alone_start_a_new_stream(data, tmp_path):
    fit(documented(data), callbacks=[ModelCheckpoint(save_weights_only=True)], max_epochs=1)
    (checkpoint,) = saved_in(tmp_path)
    model = documented(data)
    model.load_state_dict(torch.load(checkpoint)["state_dict"])
    fit(model, max_epochs=1)
    assert model.seen == stream(data, STEPS)


@pytest.mark.parametrize("given", ["to fit", "by a data module", "with workers"])
def test_other_ways_to_give_the_loader(data, tmp_path, given):
    workers = 2 if given == "with workers" else 0

    class Module(LightningDataModule):
        def train_dataloader(self):
            return wp.Loader(data, workers, steps=STEPS)

    def loaders():
        return Module() if given == "by a data module" else Module().train_dataloader()

    others = set(active_children())
    fit(model_of(None), loaders=loaders(), max_epochs=1)
    assert set(active_children()) <= others
    seen = resumed(model_of(None), saved_in(tmp_path)[0], loaders=loaders(), max_epochs=2)
    assert seen == stream(data, 8, num_workers=workers)


class Counting(list):
    """Another library's loader with a state."""

    def state_dict(self):
        return {"theirs": True}

    def load_state_dict(self, state):
        assert state == self.state_dict()


def test_several_loaders_each_resume(data, folder, tmp_path):
    def loaders(_):
        first, second = wp.Loader(data, steps=STEPS), wp.Loader(chain(folder), steps=3)
        return {"other": Counting([0, 1]), "first": first, "second": second}

    fit(model_of(loaders), max_epochs=1)
    (checkpoint,) = saved_in(tmp_path)
    seen = resumed(model_of(loaders), checkpoint, max_epochs=3)
    assert [batch["first"] for batch in seen] == stream(data, 12)
    assert [batch["second"] for batch in seen] == stream(chain(folder), 12)
    with pytest.raises(wp.PipelineError, match="states of 3 training loader"):
        resumed(documented(data), checkpoint, max_epochs=3)


def test_the_package_pytorch_lightning_resumes_too(data, tmp_path):
    package = import_module("pytorch_lightning")
    package.Trainer(**QUIET, max_epochs=1).fit(documented(data, package=package))
    model = documented(data, package=package)
    package.Trainer(**QUIET, max_epochs=2).fit(model, ckpt_path=saved_in(tmp_path)[0])
    assert model.seen == stream(data, 8)


def test_a_second_fit_continues_the_stream(data):
    model = documented(data)
    trainer = fit(model, max_epochs=1)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model)
    assert model.seen == stream(data, 12)


@pytest.mark.parametrize("estimates", [False, True])
def test_finding_a_learning_rate_uses_up_no_data(data, estimates):
    model = documented(data, estimates=estimates)
    trainer = Trainer(**QUIET, max_epochs=2)
    Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    trainer.fit(model)
    assert model.seen == stream(data, 8)


def test_a_reloaded_chain_may_change(folder, data, caplog):
    def loader(model):
        batches = samples_of(folder, wp.shuffle(6), wp.batch(2 + model.current_epoch))
        return wp.Loader(batches if model.current_epoch < 2 else data, steps=STEPS)

    model = model_of(loader)
    fit(model, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    seen = [key for batch in model.seen[:8] for key in batch]
    assert seen == keys(take(wp.Loader(samples_of(folder, wp.shuffle(6))), 20))
    assert model.seen[8:] == stream(data, 14 + STEPS)[14:]
    assert "starts epoch 2" in caplog.text


def test_datasets_that_take_turns_do_not_replay_their_first_batches(data, folder):
    model = model_of(lambda m: wp.Loader(chain(folder) if m.current_epoch % 2 else data, steps=2))
    fit(model, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert model.seen[:2] == stream(data, 2)
    assert model.seen[4:] == stream(data, 16)[14:]


@pytest.mark.parametrize("steps", [STEPS, 7])
def test_a_reloaded_chain_that_cannot_resume_starts_the_next_epoch(data, steps):
    model = model_of(lambda _: wp.Loader(data.compose(wds.slice(100)), steps=steps))
    fit(model, max_epochs=2, reload_dataloaders_every_n_epochs=1, enable_checkpointing=False)
    unbroken = stream(data, 14)
    assert model.seen == unbroken[:steps] + unbroken[7 : 7 + steps]


@pytest.mark.parametrize("why", ["cannot resume", "takes turns"])
def test_a_reloaded_chain_in_a_fixed_order_is_refused_before_it_replays(folder, data, why):
    fixed = chain(folder, shuffle=False)
    turns = [fixed.compose(wds.slice(100))] if why == "cannot resume" else [fixed, data]
    options = {"reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": False}
    model = model_of(lambda m: wp.Loader(turns[m.current_epoch % len(turns)], steps=STEPS))
    with pytest.raises(wp.PipelineError, match=r"shuffle=False.*same Loader"):
        fit(model, max_epochs=3, **options)
    assert len(model.seen) == STEPS * len(turns)

    kept = [wp.Loader(own, steps=STEPS) for own in turns]
    model = model_of(lambda m: kept[m.current_epoch % len(kept)])
    fit(model, max_epochs=3, **options)
    assert model.seen[-STEPS:] == stream(fixed, STEPS * (4 - len(turns)))[-STEPS:]


def listed(urls, *stages, **options):
    return wds.DataPipeline(wds.SimpleShardList(urls, **options), *stages)


def stock_dataset(urls, shardshuffle):
    return wds.WebDataset(urls, shardshuffle=shardshuffle).shuffle(4)


# Each builds a chain of samples from the shards and the epoch.
REPLAYING = {
    "listed": lambda urls, _: listed(urls, wp.read_tars(), wds.shuffle(4)),
    "one seed": lambda urls, _: listed(urls, wds.tarfile_to_samples(), wds.shuffle(4), seed=1),
    "dataset": lambda urls, _: stock_dataset(urls, False),
}
VARYING = {
    "seeds": lambda urls, epoch: listed(urls, wp.read_tars(), seed=epoch),
    "other shards": lambda urls, epoch: listed(urls[epoch], wp.read_tars()),
    "shuffled": lambda urls, _: listed(urls, wds.shuffle(3), wp.read_tars()),
    "dataset": lambda urls, _: stock_dataset(urls, 3),
    "resampled": lambda urls, _: wds.DataPipeline(wds.ResampledShards(urls), wp.read_tars()),
}


def fit_on_stock(folder, build):
    """Builds the chain anew for each of three epochs, and returns the batches of all."""
    urls = [f"{folder}/00{number}.tar" for number in (0, 1, 4)]
    model = model_of(
        lambda m: wp.Loader(build(urls, m.current_epoch).compose(wp.batch(2)), steps=STEPS)
    )
    fit(model, max_epochs=3, reload_dataloaders_every_n_epochs=1, enable_checkpointing=False)
    return model.seen


@pytest.mark.parametrize("way", REPLAYING)
def test_a_reloaded_stock_list_of_shards_is_refused_before_it_replays(folder, way):
    with pytest.raises(wp.PipelineError, match=r"SimpleShardList.*same Loader"):
        fit_on_stock(folder, REPLAYING[way])


@pytest.mark.parametrize("way", VARYING)
def test_a_reloaded_stock_source_whose_order_changes_goes_on(folder, way):
    assert len(fit_on_stock(folder, VARYING[way])) == 3 * STEPS


def test_ranks_that_are_in_different_epochs_start_other_data_in_the_same_one(folder, tmp_path):
    write_shards(tmp_path / "uneven", [2, 12])
    chains = chain(tmp_path / "uneven", passes=1, shuffle=False), chain(folder)
    epochs = []
    for rank in 0, 1:
        loaders = [wp.Loader(data, steps=STEPS, rank=rank, world_size=2) for data in chains]
        model = model_of(lambda model, loaders=loaders: loaders[model.current_epoch])
        fit(model, max_epochs=2, reload_dataloaders_every_n_epochs=1, enable_checkpointing=False)
        epochs.append([loader.epoch for loader in loaders])
    (first_old, first_new), (second_old, second_new) = epochs
    assert first_old != second_old and first_new == second_new == 1


def test_without_steps_each_reload_of_such_a_chain_is_a_whole_epoch_in_a_new_order(data):
    model = model_of(lambda _: wp.Loader(data.compose(wds.slice(100))))
    fit(model, max_epochs=3, reload_dataloaders_every_n_epochs=1, enable_checkpointing=False)
    seen = [key for batch in model.seen for key in batch]
    epochs = {tuple(seen[start : start + 14]) for start in range(0, len(seen), 14)}
    assert len(epochs) == 3 and all(len(set(epoch)) == 14 for epoch in epochs)


def test_a_reloaded_loader_that_the_user_has_placed_stays_there(data):
    def loader(model):
        placed = wp.Loader(data, steps=STEPS)
        placed.set_epoch(model.current_epoch)
        return placed

    model = model_of(loader)
    fit(model, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert model.seen[STEPS:] == stream(data, 7 + STEPS)[7:]


def test_a_resume_makes_no_survey(folder, tmp_path, monkeypatch):
    data = samples_of(folder, wp.shuffle(20), wp.bucket(TABLE, 2, sync=True))
    expected = stream(data, 8)
    fit(documented(data), max_epochs=1)
    monkeypatch.setattr("pipeline.loader.loader.decide", None)
    model = documented(data, estimates=True)
    assert resumed(model, saved_in(tmp_path)[0], max_epochs=2) == expected


@pytest.mark.parametrize(
    ("loaders", "cure"),
    [
        (lambda data: wp.Loader(data), "steps="),
        (lambda data: {"ours": wp.Loader(data, steps=STEPS), "other": count()}, "has a length"),
        (lambda data: wp.Loader(data, steps=STEPS, rank=0, world_size=2), "gather_state=True"),
    ],
)
def test_checkpoints_that_could_not_resume_are_refused_at_the_start(data, loaders, cure):
    model = model_of(lambda _: loaders(data))
    with pytest.raises(wp.PipelineError, match=cure):
        fit(model, max_steps=9)
    assert not model.seen
    fit(model, max_steps=9, enable_checkpointing=False)
    assert len(model.seen) == 9


def test_the_late_split_resumes_from_one_ranks_state(folder, tmp_path):
    late = [wp.read_addresses(), wp.batch(4, drop_last=True), wp.split_batches(), wp.fetch()]
    data = wds.DataPipeline(wp.shards(folder), *late)
    write_index(folder)

    def model(rank):
        return model_of(lambda _: wp.Loader(data, steps=STEPS, rank=rank, world_size=2))

    fit(model(0), max_epochs=1)
    seen = resumed(model(1), saved_in(tmp_path)[0], max_epochs=2)
    assert seen[STEPS:] == stream(data, 8, rank=1, world_size=2)[STEPS:]


def test_a_trainer_that_trains_on_no_loader_is_left_alone(data):
    model = model_of(lambda _: [[[{"__key__": "other"}]]], validates=True)
    model.training_step = lambda _: model.layer(torch.ones(1)).sum()
    model.val_dataloader = lambda: wp.Loader(data)
    trainer = Trainer(**QUIET, max_epochs=2)
    trainer.fit(model)
    assert [type(callback) for callback in trainer.callbacks] == [ModelCheckpoint]


def test_the_callback_adds_nothing_to_a_checkpoint(data):
    fit(documented(data), max_epochs=1, enable_checkpointing=False).save_checkpoint("a.ckpt")
    assert torch.load("a.ckpt")["callbacks"] == {}


def test_two_ranks_resume_and_one_rank_takes_over(tmp_path):
    every_key = write_shards(tmp_path / "data", [12, 12, 12, 12])
    data = chain(tmp_path / "data", passes=1)
    results = run_ranks("lightning_ranks", tmp_path)
    for rank, result in enumerate(results):
        unbroken = stream(data, 12, rank=rank, world_size=2)
        for name, (before, after) in result.items():
            assert before and after and before + after == unbroken, name

    before = [batch for result in results for batch in result["epochs"][0]]
    model = documented(data)
    model.on_load_checkpoint = lambda _: None
    after = resumed(model, tmp_path / "epochs.ckpt", max_epochs=5)
    assert sorted(key for batch in before + after for key in batch) == sorted(every_key)


def test_a_hook_may_skip_batches_after_a_resume(data, tmp_path):
    fit(documented(data), max_epochs=1)
    skipping = LambdaCallback(on_train_start=lambda trainer, _: trainer.train_dataloader.skip(5))
    seen = resumed(documented(data), saved_in(tmp_path)[0], callbacks=[skipping], max_epochs=3)
    assert seen[STEPS:] == stream(data, 17)[STEPS + 5 :]
