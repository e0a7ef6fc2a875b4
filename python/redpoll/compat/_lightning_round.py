"""One round of Lightning's own loop, which goes on from where the client's last round stopped."""

import contextlib
import functools
import inspect
import random
import zlib
from collections.abc import Mapping
from typing import Any

from redpoll._app import Context
from redpoll._errors import BadValue
from redpoll.compat import _adapter
from redpoll.compat._lightning_data import DataPosition
from redpoll.compat._lightning_metrics import TrainingMetrics
from redpoll.compat._optimizer_state import OptimizerState
from redpoll.compat._parameters import FrozenParameters, check_all_are_sent


def restore_progress(trainer: Any, saved: Mapping[str, Any]) -> None:
    """Sets a new trainer's counts of epochs, batches and steps to the client's."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit_loop.epoch_progress.increment_by(saved.get("epoch", 0))
    epoch_loop.batch_progress.total.increment_by(saved.get("batches", 0))
    epoch_loop._batches_that_stepped = saved.get("batches_that_stepped", 0)
    automatic = epoch_loop.automatic_optimization.optim_progress.optimizer.step
    for progress in (automatic, epoch_loop.manual_optimization.optim_step_progress):
        progress.total.increment_by(saved.get("step", 0))


def restore_others(package: Any, trainer: Any, saved: Mapping[str, Any]) -> None:
    """Loads the states of a new trainer's callbacks, precision and data module."""
    for name, owner in _other_stateful(package, trainer).items():
        if state := saved.get("others", {}).get(name):
            owner.load_state_dict(state)


def _other_stateful(package: Any, trainer: Any) -> dict[str, Any]:
    # A Timer starts anew, so that `max_time` limits each round.
    timer = package.callbacks.Timer
    found = {it.state_key: it for it in trainer.callbacks if not isinstance(it, timer)}
    found |= {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
    return {name: it for name, it in found.items() if it is not None}


class LightningRound:
    """Changes one trainer's loops, so that `fit` resumes from `ctx.state` and stops in time.

    Stopping by `max_steps` would change the length of the schedule. Stopping by `should_stop` would
    validate and end the epoch, and so step the schedulers that count epochs.
    """

    def __init__(
        self,
        package: Any,
        trainer: Any,
        ctx: Context,
        saved: Mapping[str, Any],
        undo: contextlib.ExitStack,
    ) -> None:
        self._package, self._trainer, self._ctx = package, trainer, ctx
        self._saved = saved
        self._length = _adapter.round_length(ctx)
        self._data = DataPosition(saved.get("data", {}), undo)
        self._metrics = TrainingMetrics(trainer, saved.get("metrics", {}))
        self._optimizer_state: OptimizerState | None = None
        self._frozen: FrozenParameters | None = None
        self._seed_after_loaders = 0
        self._first_epoch: int = saved.get("epoch", 0)
        self._first_step: int = saved.get("step", 0)
        self._step_at_epoch_start: int | None = None
        self._has_loaders = self._has_begun = False
        self._last_step = self._first_step
        if self._length.steps is not None:
            # With several optimisers a batch takes several steps, so a round may overshoot.
            self._last_step += max(1, self._length.steps - saved.get("extra_steps", 0))

        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        for loop, mixin in [(fit_loop, _FitLoop), (epoch_loop, _EpochLoop)]:
            loop.__class__, loop.redpoll_round = _mixed(mixin, loop.__class__), self
        restore_progress(trainer, saved)
        counter = package.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, __, *batch: self._on_batch_end(*batch)
        )
        trainer.callbacks.append(counter)

    def run(self, module: Any, data: Any) -> tuple[int, dict[str, float]]:
        """Trains, and gives this process's samples and metrics."""
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise BadValue("a training_step that takes dataloader_iter is not supported")
        trainer = self._trainer
        trainer.fit(module, data)
        epochs_begun = trainer.current_epoch + bool(self._data.batches_in_epoch)
        if trainer.lr_scheduler_configs and (
            0 <= trainer.max_steps < self._last_step or 0 <= trainer.max_epochs < epochs_begun
        ):
            _adapter.warn_of_ended_schedule("max_steps or max_epochs")
        return self._metrics.samples, self._metrics.of_round()

    def save(self) -> dict[str, Any]:
        assert self._optimizer_state is not None and self._frozen is not None
        others = _other_stateful(self._package, self._trainer)
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        extra_steps = trainer.global_step - self._last_step if self._length.steps else 0
        return {
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "extra_steps": max(0, extra_steps),
            "batches": epoch_loop.batch_progress.total.completed,
            "batches_that_stepped": epoch_loop._batches_that_stepped,
            "data": self._data.save(),
            "metrics": self._metrics.save(),
            "optimizer": self._optimizer_state.save(),
            "frozen": self._frozen.changes(),
            "others": {name: it.state_dict() for name, it in others.items()},
        }

    def _on_batch_end(self, output: Any, batch: Any, index: int) -> None:
        self._metrics.on_batch_end(output, batch, index)
        trainer = self._trainer
        is_stream = self._length.epochs and trainer.num_training_batches == float("inf")
        if is_stream and 0 <= trainer.max_steps < trainer.global_step - self._first_step:
            raise BadValue(
                "one round has taken more than the trainer's max_steps, and the stream may never "
                "end: give the length of a round, as in --config steps=20"
            )

    def is_over(self) -> bool:
        if self._length.epochs is None:
            return bool(self._trainer.global_step >= self._last_step)
        return bool(self._trainer.current_epoch >= self._first_epoch + self._length.epochs)

    def restore(self) -> None:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        check_all_are_sent(trainer.optimizers, trainer.lightning_module)
        self._optimizer_state = OptimizerState(trainer.optimizers, schedulers)
        self._frozen = FrozenParameters(trainer.lightning_module)
        self._metrics.on_train_start()
        if self._saved:
            self._optimizer_state.load(self._saved["optimizer"])
            self._frozen.load(self._saved["frozen"])
            restore_others(self._package, trainer, self._saved)

    def _reloads_with_a_seed(self) -> bool:
        reloads = self._trainer.reload_dataloaders_every_n_epochs
        return bool(reloads) and not _adapter.is_secret(self._ctx)

    def before_new_loaders(self) -> None:
        """Seeds by the epoch, so that a reloaded loader is alike in all rounds of one epoch."""
        if self._reloads_with_a_seed():
            self._seed_after_loaders = random.getrandbits(32)
            first = self._ctx.seed if self._data.seed is None else self._data.seed
            _adapter.seed_all(zlib.crc32(f"{first} {self._trainer.current_epoch}".encode()))

    def on_new_loaders(self, loaders: list[Any]) -> None:
        is_first, self._has_loaders = not self._has_loaders, True
        if is_first:
            # Seeding waits until now, so that a random split in `setup` is the same in every round.
            _adapter.seed_for_training(self._ctx)
        elif self._reloads_with_a_seed():
            _adapter.seed_all(self._seed_after_loaders)
        seed = _adapter.shared_seed(self._ctx)
        self._data.attach(loaders, self._trainer.current_epoch, seed, is_first)

    def begin_epoch(self, fetcher: Any) -> None:
        if self._has_begun:
            self._data.note_epoch_start()
            iter(fetcher)
        else:
            # Lightning made this epoch's iterator when it asked for the loaders.
            self._data.skip_done_batches(fetcher)
        self._has_begun, done = True, self._data.batches_in_epoch
        self._trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(done)
        self._step_at_epoch_start = None if done else self._trainer.global_step

    def stops_mid_epoch(self) -> bool:
        """Called when the loop over an epoch's batches has ended, for whatever reason."""
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if (self.is_over() or trainer.should_stop) and not epoch_loop._num_ready_batches_reached():
            self._data.batches_in_epoch = epoch_loop.batch_progress.current.ready
            self._metrics.on_stop_mid_epoch()
            return True
        if self._length.steps and trainer.global_step == self._step_at_epoch_start:
            raise BadValue("a whole epoch took no optimiser step, so the round would never end")
        self._data.batches_in_epoch = 0
        self._metrics.on_epoch_end()
        return False


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _FitLoop:
    """Overrides Lightning's loop over epochs."""

    @property
    def done(self: Any) -> bool:
        return bool(
            self.max_batches == 0 or self.trainer.should_stop or self.redpoll_round.is_over()
        )

    def run(self: Any) -> None:
        self.redpoll_round.restore()
        super().run()  # type: ignore[misc]

    def setup_data(self: Any) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            self.redpoll_round.before_new_loaders()
        super().setup_data()  # type: ignore[misc]

    def _load_combined_loader_states(self: Any) -> None:
        self.redpoll_round.on_new_loaders(self._combined_loader.flattened)

    def on_advance_end(self: Any) -> None:
        if not self.redpoll_round.stops_mid_epoch():
            super().on_advance_end()  # type: ignore[misc]


class _EpochLoop:
    """Overrides Lightning's loop over an epoch's batches."""

    @property
    def _is_training_done(self: Any) -> bool:
        return bool(self._num_ready_batches_reached() or self.redpoll_round.is_over())

    def on_run_start(self: Any, data_fetcher: Any) -> None:
        self.redpoll_round.begin_epoch(data_fetcher)
