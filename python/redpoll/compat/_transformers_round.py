"""One round of a Trainer's own loop, which goes on from where the client's last round stopped."""

import contextlib
import copy
import sys
from collections.abc import Mapping
from typing import Any

from redpoll._app import Context
from redpoll._errors import BadValue
from redpoll.compat import _adapter
from redpoll.compat._batches import batch_size
from redpoll.compat._optimizer_state import OptimizerState
from redpoll.compat._parameters import FrozenParameters, check_all_are_sent


def restore_progress(trainer: Any, saved: Mapping[str, Any]) -> None:
    """Lets a Trainer that only evaluates know how far the client's training has come."""
    if saved:
        state = trainer.state
        state.global_step, state.max_steps = saved["step"], saved["schedule_steps"]
        state.epoch = saved["fractional_epoch"]


class TrainerRound:
    """Wraps methods of one Trainer, so that `train` resumes from `saved` and stops in time.

    The Trainer's own resuming needs a folder with all weights, would bring back the last round's
    random state, and loses its position in a stream that has no length.
    """

    def __init__(self, trainer: Any, ctx: Context, saved: Mapping[str, Any]) -> None:
        import torch

        self._trainer, self._ctx, self._saved = trainer, ctx, saved
        self._length = _adapter.round_length(ctx)
        self._first_step: int = saved.get("step", 0)
        self._epoch: int = saved.get("epoch", 0)
        self._batches_in_epoch: int = saved.get("batches_in_epoch", 0)
        self._epochs_done = self._samples = self._schedule_steps = self._schedule_epochs = 0
        self._rate = 0.0
        self._loss: Any = 0.0
        self._is_mid_epoch = False
        self._batches_per_epoch = sys.maxsize
        self._optimizer_state: OptimizerState | None = None

        # Clients may share the arguments that `make` has given.
        args = trainer.args = copy.copy(trainer.args)
        args.seed = _adapter.shared_seed(ctx)
        # An epoch may span rounds, so its order comes from the seed of the client's first round.
        first_seed = args.seed if args.data_seed is None else args.data_seed
        self._data_seed: int = saved.get("data_seed", first_seed)
        args.data_seed = trainer.accelerator.dataloader_config.data_seed = self._data_seed
        args.ignore_data_skip = False
        self._shuffler = torch.Generator()
        self._frozen = FrozenParameters(trainer.model)
        self._loader: Any = None
        self._undo = contextlib.ExitStack()

        for name, wrapper in {
            "_get_train_sampler": self._get_train_sampler,
            "get_train_dataloader": self._get_train_dataloader,
            "set_initial_training_values": self._set_initial_training_values,
            "_init_training_state": self._init_training_state,
            "_prepare_for_training": self._prepare_for_training,
            "_run_epoch": self._run_epoch,
            "training_step": self._training_step,
        }.items():
            setattr(trainer, name, _around(getattr(trainer, name), wrapper))
        trainer._load_rng_state = trainer._save_checkpoint = _do_nothing
        # This Trainer is new and has nothing to free: see `_adapter.old_trainers`.
        trainer.accelerator.free_memory = _do_nothing
        trainer.add_callback(_callback(self._on_step_end, self._on_epoch_end))

    def run(self) -> tuple[int, dict[str, float]]:
        """Trains, and gives this process's samples and metrics."""
        _adapter.seed_for_training(self._ctx)
        trainer = self._trainer
        with self._undo:
            trainer.train()
        steps = trainer.state.global_step - self._first_step
        if not steps:
            return 0, {}
        is_constant = trainer.args.lr_scheduler_type in (
            "constant",
            "constant_with_warmup",
            "inverse_sqrt",
            "reduce_lr_on_plateau",
        )
        has_ended = trainer.state.global_step > self._schedule_steps
        if has_ended and not (is_constant and trainer._created_lr_scheduler):
            _adapter.warn_of_ended_schedule("max_steps or num_train_epochs")
        metrics = {"loss": float(self._loss) / steps, "learning_rate": float(self._rate)}
        return self._samples, metrics

    def save(self) -> dict[str, Any]:
        assert self._optimizer_state is not None
        scaler = self._trainer.accelerator.scaler
        return {
            "step": self._trainer.state.global_step,
            "epoch": self._epoch,
            "batches_in_epoch": self._batches_in_epoch,
            "schedule_steps": self._schedule_steps,
            "fractional_epoch": self._trainer.state.epoch,
            "data_seed": self._data_seed,
            "frozen": self._frozen.changes(),
            "optimizer": self._optimizer_state.save(),
            "scaler": None if scaler is None else scaler.state_dict(),
        }

    def _get_train_sampler(self, wrapped: Any, *arguments: Any, **options: Any) -> Any:
        sampler = wrapped(*arguments, **options)
        if getattr(sampler, "generator", True) is None:
            sampler.generator = self._shuffler
        return sampler

    def _get_train_dataloader(self, wrapped: Any) -> Any:
        self._loader = loader = wrapped()
        # A subclass may make a loader of its own.
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if getattr(sampler, "generator", True) is None:
            self._undo.enter_context(_adapter.replaced(sampler, "generator", self._shuffler))
        return loader

    def _set_initial_training_values(self, wrapped: Any, *arguments: Any) -> tuple[Any, ...]:
        self._schedule_epochs, *others = wrapped(*arguments)
        self._batches_per_epoch = others[-2]
        # The round decides when to stop. The schedule is made from `max_steps`, which stays.
        return sys.maxsize, *others

    def _init_training_state(
        self, wrapped: Any, max_steps: int, steps_per_epoch: int, _: int, *others: Any
    ) -> tuple[int, int]:
        wrapped(max_steps, steps_per_epoch, self._schedule_epochs, *others)
        if self._batches_in_epoch >= self._batches_per_epoch:
            # The data has shrunk since the last round.
            self._epoch, self._batches_in_epoch = self._epoch + 1, 0
        state, self._schedule_steps = self._trainer.state, max_steps
        state.global_step = self._first_step
        state.epoch = self._epoch + self._batches_in_epoch / self._batches_per_epoch
        most_steps = self._length.steps or (self._length.epochs or 1) * steps_per_epoch
        if self._first_step + most_steps > max_steps:
            # One more, since the Trainer evaluates at `max_steps`, which steps a plateau scheduler.
            state.max_steps = self._first_step + most_steps + 1
        return self._epoch, self._batches_in_epoch

    def _prepare_for_training(self, wrapped: Any, *arguments: Any) -> Any:
        prepared, trainer = wrapped(*arguments), self._trainer
        # Accelerate wraps the optimiser.
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        if type(optimizer).__name__ == "LayerWiseDummyOptimizer" or "lomo" in trainer.args.optim:
            raise BadValue(f"optim={trainer.args.optim.value} is not supported: it saves no state")
        check_all_are_sent([optimizer], trainer.model)
        self._optimizer_state = OptimizerState([optimizer], [trainer.lr_scheduler])
        if self._saved:
            self._frozen.load(self._saved["frozen"])
            self._optimizer_state.load(self._saved["optimizer"])
            if self._saved["scaler"] and trainer.accelerator.scaler is not None:
                trainer.accelerator.scaler.load_state_dict(self._saved["scaler"])
        return prepared

    def _run_epoch(self, wrapped: Any, **options: Any) -> None:
        self._shuffler.manual_seed(self._data_seed + self._epoch)
        samples_before = self._samples
        # The Trainer skips the batches that are done only if it is told that it resumes.
        wrapped(**options | {"resume_from_checkpoint": "ctx.state"})
        if not self._is_mid_epoch:
            self._epoch, self._batches_in_epoch = self._epoch + 1, 0
            self._epochs_done += self._samples > samples_before
        if self._epochs_done == self._length.epochs:
            self._trainer.control.should_training_stop = True

    def _training_step(
        self, wrapped: Any, model: Any, inputs: Any, *more: Any, **named: Any
    ) -> Any:
        main_input = getattr(self._trainer.model, "main_input_name", None)
        has_main = isinstance(inputs, Mapping) and main_input in inputs
        batch = inputs[main_input] if has_main else inputs
        self._samples += batch_size(batch, self._loader, self._batches_in_epoch)
        self._batches_in_epoch += 1
        self._rate = self._trainer._get_learning_rate()
        loss = wrapped(model, inputs, *more, **named)
        self._loss = self._loss + loss.detach().float()
        return loss

    def _on_step_end(self, state: Any, control: Any) -> None:
        if state.global_step - self._first_step == self._length.steps:
            control.should_training_stop = True

    def _on_epoch_end(self, state: Any, control: Any) -> None:
        has_batches_left = self._batches_in_epoch < self._batches_per_epoch
        self._is_mid_epoch = control.should_training_stop and has_batches_left
        if self._is_mid_epoch:
            # Only the round has ended. An evaluation now would step a plateau scheduler early.
            control.should_evaluate = False


def _around(method: Any, wrapper: Any) -> Any:
    return lambda *arguments, **options: wrapper(method, *arguments, **options)


def _do_nothing(*arguments: Any, **options: Any) -> None:
    return None


def _callback(on_step_end: Any, on_epoch_end: Any) -> Any:
    import transformers

    callback = transformers.TrainerCallback()
    callback.on_step_end = lambda args, state, control, **_: on_step_end(state, control)
    callback.on_epoch_end = lambda args, state, control, **_: on_epoch_end(state, control)
    return callback
