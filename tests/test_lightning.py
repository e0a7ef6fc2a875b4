"""The adapter for Lightning."""

import functools
import os
import warnings

import lightning.pytorch as pl
import pytest
import redpoll
import torch
from adapters import (
    alone,
    assert_differ,
    assert_same,
    called,
    first_model,
    played,
    trained_secretly,
)
from redpoll.compat import _adapter
from redpoll.compat.lightning import app
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:::lightning")]


def rows(count=13):
    """The last of each is its index."""
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x.sum(1, keepdim=True), torch.arange(count))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows())


class Data(pl.LightningDataModule):
    def __init__(self, loader=lambda: DataLoader(rows(), 2)):
        super().__init__()
        self.train_dataloader = loader


class ValidatedData(Data):
    def setup(self, stage):
        if stage == "fit":
            self.held_out = rows(5)

    def val_dataloader(self):
        return DataLoader(self.held_out, 2)


def one_cycle(module, optimizer):
    total = module.trainer.estimated_stepping_batches
    return {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, total), "interval": "step"}


def by_epoch(module, optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [0, 1], 0.5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


def plateau(monitor, module, optimizer, **more):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.7)
    return {"scheduler": scheduler, "monitor": monitor, **more}


class Module(pl.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(dropout), nn.Tanh(), nn.Linear(4, 1))
        self.schedule, self.seen = one_cycle, []

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        batch = batch["a"] if isinstance(batch, dict) else batch
        self.seen += batch[2].tolist()
        self.log("index", batch[2].float().mean())
        self.log(
            "error", loss := self.loss(batch), on_step=True, on_epoch=True, batch_size=len(batch[0])
        )
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return {"optimizer": optimizer, "lr_scheduler": self.schedule(self, optimizer)}


class TwoOptimizers(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch) * (1 + self.global_step + self.current_epoch))
            optimizer.step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.net[0].parameters(), 0.05)
        second = torch.optim.SGD(self.net[3].parameters(), 0.001, momentum=0.9)
        return [first, second], [lr_scheduler.StepLR(first, 1, 0.5)]


class Late(Module):
    def __init__(self):
        super().__init__()
        del self.net

    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = nn.Linear(3, 1)


class Thawing(Module):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.requires_grad_(True)


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, module, optimizer):
        self.after = lr_scheduler.CosineAnnealingLR(optimizer, 4)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch:
            self.after.step()


def make(ctx, module=Module, schedule=one_cycle, data=Data, **options):
    module = module()
    module.schedule = schedule
    return pl.Trainer(**{"max_steps": 15, "accelerator": "cpu"} | options), module, data()


def trained_alone(make):
    def train():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, module, data = make(None, **quiet)
        with warnings.catch_warnings(action="ignore"):
            trainer.fit(module, data)
        return module

    return alone(train)


def loading(loader):
    return {"data": lambda: Data(loader)}


# An epoch is 7 batches, or 4 steps of two batches.
CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
STEPS = {"steps": 5}
CASES = {
    "steps": (CLIPPED, STEPS),
    "epochs": (CLIPPED | {"max_steps": -1, "max_epochs": 6}, {"epochs": 2}),
    "rounds that end with epochs": (CLIPPED | {"max_steps": 12}, {"steps": 4}),
    "a schedule by epoch": (CLIPPED | {"schedule": by_epoch}, STEPS),
    "a plateau": (
        CLIPPED | {"schedule": functools.partial(plateau, "val_loss"), "data": ValidatedData},
        STEPS,
    ),
    "a plateau by step": (
        {
            "schedule": functools.partial(plateau, "val_loss", interval="step", strict=False),
            "data": ValidatedData,
            "val_check_interval": 1,
            "check_val_every_n_epoch": None,
        },
        STEPS,
    ),
    "two optimisers": ({"module": TwoOptimizers, "max_steps": 27}, {"steps": 9}),
    "layers made late": ({"module": Late, "precision": "64-true"}, STEPS),
    "a stream": (CLIPPED | loading(lambda: DataLoader(Stream(), 2)), STEPS),
    "two loaders": (
        loading(lambda: {"a": DataLoader(rows(5), 2), "b": DataLoader(rows(), 2)}),
        STEPS,
    ),
    "a generator": (
        loading(lambda: DataLoader(rows(), 2, True, generator=torch.Generator().manual_seed(1))),
        STEPS,
    ),
    "a layer that thaws": ({"module": Thawing}, STEPS),
    "a scheduler in another": ({"schedule": WarmUp}, STEPS),
    "part of each epoch": ({"limit_train_batches": 3}, STEPS),
}


@pytest.mark.parametrize(("options", "config"), CASES.values(), ids=CASES)
def test_rounds_equal_lightning_alone(options, config):
    made = functools.partial(make, **options)
    assert_same(played(app(made), 3, config=config)[-1].model, trained_alone(made).state_dict())


def test_a_loader_with_processes_goes_on_too():
    loader = functools.partial(DataLoader, rows(), 2, num_workers=1, persistent_workers=True)
    found = played(app(functools.partial(make, **loading(loader))), 3, config=STEPS)[-1].model
    assert_same(found, trained_alone(make).state_dict())


def test_a_plateau_sees_the_mean_of_an_epoch_that_spans_rounds():
    class Recording(Module):
        def lr_scheduler_step(self, scheduler, metric):
            monitored.append(metric.item())

    monitored, schedule = [], functools.partial(plateau, "error_epoch")
    made = functools.partial(make, module=Recording, schedule=schedule)
    played(app(made), 5, config={"steps": 3})
    trained_alone(made)
    assert len(monitored) == 4 and monitored[:2] == monitored[2:]


def test_each_client_and_epoch_has_an_order_of_its_own_in_the_same_split():
    class Split(pl.LightningDataModule):
        def setup(self, stage):
            self.part, _ = random_split(rows(20), [13, 7])

        def train_dataloader(self):
            return DataLoader(self.part, 2, shuffle=True)

    def recording(ctx):
        trainer, module, data = make(ctx, data=Split)
        module.seen = seen.setdefault(ctx.client, [])
        return trainer, module, data

    seen = {}
    played(app(recording), 3, clients=2, config=STEPS)
    epochs = [tuple(seen[client][start : start + 13]) for client in "01" for start in (0, 13)]
    assert len(set(epochs)) == 4 and len(set().union(*epochs)) == 13 == len(set(epochs[0]))


def test_a_loader_that_clients_share_carries_nothing_between_them():
    shared = DataLoader(rows(), 2, shuffle=True)
    a, b = (
        played(app(functools.partial(make, data=data)), 2, clients=2, config=STEPS)[-1].model
        for data in (lambda: shared, lambda: DataLoader(rows(), 2, shuffle=True))
    )
    assert_same(a, b)


def test_data_that_has_shrunk_starts_again():
    def shrinking(ctx):
        return make(ctx, **loading(lambda: DataLoader(rows(13 if ctx.round < 2 else 3), 2)))

    assert [r.samples for r in played(app(shrinking), 2, config=STEPS)] == [10, 3 + 3 + 2]


def test_samples_and_metrics_and_nothing_else(capfd, caplog):
    stops = pl.callbacks.EarlyStopping("no such metric")
    callbacks = [stops, pl.callbacks.LearningRateMonitor(), pl.callbacks.ModelCheckpoint("stray")]
    made = app(lambda ctx: make(ctx, data=ValidatedData, callbacks=[*callbacks], **CLIPPED))
    first, second = played(made, 2, config={"steps": 3})
    assert (first.samples, second.samples) == (12, 1 + 8)
    assert first.metrics["train.index"] == 5.5
    assert first.metrics["train.loss"] == pytest.approx(first.metrics["train.error"])
    module = Module()
    module.load_state_dict(first.model)
    assert first.metrics["evaluate.val_loss"] == pytest.approx(module.loss(rows(5).tensors).item())
    assert called(made, "evaluate", first.model).samples == 5
    [whole] = played(app(make), 1)
    assert whole.samples == 13 and not whole.failures
    assert whole.metrics.keys() == {"train.loss", "train.index", "train.error"}
    assert capfd.readouterr() == ("", "") and not os.listdir()
    assert all("is exported to" in message for message in caplog.messages)


def test_training_goes_on_past_the_trainers_limit_with_a_warning(caplog):
    _adapter.warn_of_ended_schedule.cache_clear()
    made = functools.partial(make, schedule=by_epoch)
    found = played(app(functools.partial(made, max_steps=-1, max_epochs=1)), 3, config=STEPS)
    assert "past the trainer's max_steps or max_epochs" in caplog.text
    assert_same(found[-1].model, trained_alone(made).state_dict())


def test_a_schedule_that_is_made_longer_goes_on_from_the_same_step():
    def cosine(module, optimizer):
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, module.trainer.max_steps)
        module.on_train_batch_start = lambda *_: rates.append(optimizer.param_groups[0]["lr"])
        return {"scheduler": scheduler, "interval": "step"}

    rates = []
    made = app(lambda ctx: make(ctx, schedule=cosine, max_steps=5 if ctx.round < 2 else 15))
    played(made, 3, config=STEPS)
    trained_alone(functools.partial(make, schedule=cosine))
    assert rates[5:15] == rates[20:] and min(rates[5:15]) > 0


def test_validation_knows_how_far_training_has_come():
    class Annealed(Module):
        def validation_step(self, batch):
            self.log_dict({"step": 1.0 * self.global_step, "epochs": 1.0 * self.current_epoch})

    made = app(functools.partial(make, module=Annealed, data=ValidatedData))
    found = played(made, 2, config=STEPS)[-1].metrics
    assert (found["evaluate.step"], found["evaluate.epochs"]) == (10, 1)


def test_a_loader_for_each_epoch_draws_anew_and_alike_in_all_its_rounds():
    def recording(ctx):
        data = loading(lambda: DataLoader(random_split(rows(40), [6, 34])[0], 2))
        trainer, module, data = make(ctx, reload_dataloaders_every_n_epochs=1, **data)
        module.seen = seen.setdefault(ctx.config["steps"], [])
        return trainer, module, data

    seen = {}
    played(app(recording), 3, config={"steps": 2}), played(app(recording), 1, config={"steps": 6})
    assert seen[2] == seen[6] and set(seen[2][:6]) != set(seen[2][6:])


def test_samples_are_counted_whatever_shape_a_batch_has():
    class Detector(Module):
        def training_step(self, batch):
            return self.loss([torch.stack(part) for part in batch])

        validation_step = training_step

        def train_dataloader(self):
            return DataLoader(rows(), 2, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))

        val_dataloader = train_dataloader

    made = app(functools.partial(make, module=Detector, data=lambda: None))
    assert [r.samples for r in played(made, 2, config=STEPS)] == [10, 3 + 6]
    assert called(made, "evaluate", first_model(made)).samples == 13


def test_an_endless_stream_needs_steps():
    made = functools.partial(
        make, max_steps=3, schedule=by_epoch, data=lambda: DataLoader(Stream())
    )
    with pytest.raises(redpoll.BadValue, match="the stream may never end"):
        called(app(made), "train", Module().state_dict())


def test_a_callbacks_state_goes_on():
    class Counter(pl.Callback):
        count = 0

        def on_train_batch_end(self, trainer, module, *_):
            self.count += 1
            module.log("count", float(self.count), reduce_fx="max")

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    rounds = played(app(lambda ctx: make(ctx, callbacks=Counter())), 2, config=STEPS)
    assert [r.metrics["train.count"] for r in rounds] == [5, 10]


def test_dropout_follows_the_seed_unless_that_is_secret(monkeypatch, caplog):
    def seeding(ctx):
        pl.seed_everything(7)
        return make(ctx, lambda: Module(0.5))

    made = app(seeding)
    model = first_model(made)
    a, again, b = (called(made, "train", model, seed=seed).model for seed in (1, 1, 2))
    assert_same(a, again)
    assert_differ(a, b)
    assert_differ(*(trained_secretly(made, model, monkeypatch).model for _ in range(2)))
    assert not caplog.records and "PL_GLOBAL_SEED" not in os.environ


def test_the_other_package_and_its_export():
    import pytorch_lightning

    class Other(pytorch_lightning.LightningModule):
        def __init__(self, width=1):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Linear(3, width)

        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def train_dataloader(self):
            return DataLoader(rows(), 2)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    made = app(lambda ctx: (pytorch_lightning.Trainer(accelerator="cpu"), Other(2), None))
    *_, last = played(made, 2, config=STEPS, out="out")
    assert_differ(last.model, first_model(made))
    assert_same(Other.load_from_checkpoint("out/export/model.ckpt").state_dict(), last.model)
    with pytest.raises(redpoll.BadValue, match=r"trainer from lightning\.pytorch, so the module"):
        first_model(app(lambda ctx: (pl.Trainer(), Other(), None)))


class TrainsAnother(Module):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), torch.ones(7, requires_grad=True)])


class NeverSteps(TwoOptimizers):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda ctx: make(ctx)[:2], "not tuple of 2"),
        (lambda ctx: make(ctx)[::-1], "in that order"),
        (lambda ctx: (pl.Trainer(), Module, None), "gave the class Module"),
        (lambda ctx: (*make(ctx)[:2], torch.utils.data.Subset([], [])), "wrap it in a DataLoader"),
        (functools.partial(make, devices=2), "for 2 processes, but this client is 1"),
        (functools.partial(make, devices=2, strategy="ddp_spawn"), "Redpoll must start it"),
        (functools.partial(make, module=TrainsAnother), r"shape \[7\] that is no parameter"),
        (functools.partial(make, reload_dataloaders_every_n_epochs=2), "must be 0 or 1"),
        (functools.partial(make, fast_dev_run=True), "fast_dev_run"),
        (functools.partial(make, module=NeverSteps), "took no optimiser step"),
        (
            lambda ctx: make(ctx, callbacks=pl.callbacks.StochasticWeightAveraging(0.1)),
            "StochasticWeightAveraging is not supported",
        ),
    ],
)
def test_what_is_refused(made, message):
    with pytest.raises(redpoll.BadValue, match=message):
        called(app(made), "train", Module().state_dict(), config=STEPS)
