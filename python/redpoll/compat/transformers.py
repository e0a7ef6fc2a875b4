"""Makes an app of a Hugging Face `Trainer`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any

from redpoll._app import App, Context
from redpoll._errors import BadValue
from redpoll._update import Score, Update
from redpoll.compat import _adapter
from redpoll.compat._adapter import Make
from redpoll.compat._parameters import FrozenParameters
from redpoll.compat._transformers_round import TrainerRound, restore_progress
from redpoll.compat._transformers_weights import TrainerWeights

__all__ = ["app"]

_NAME = "transformers"

# Timings differ from run to run, and say nothing about the model.
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time", "_jit_compilation_time")
_PROGRESS = ("epoch", "num_input_tokens_seen")


def app(make: Callable[[Context], Any], *, version: str = "1", name: str | None = None) -> App:
    """Returns an `App` that trains with a Hugging Face `Trainer`.

    In each round, a client trains for the `steps` or `epochs` in the run's config; by default for
    one epoch. If the model is a PEFT model, only its adapter is sent.

    Args:
        make: `make(ctx)` returns a new `Trainer` each time. It is also called on the coordinator.
            The trainer's `max_steps` or `num_train_epochs` is the length of the schedule over all
            rounds.
        version: As for `App`.
        name: As for `App`.
    """
    return _adapter.app(
        make, version, name, init=_init, train=_train, evaluate=_evaluate, export=_export
    )


def _init(make: Make, ctx: Context) -> Any:
    with _trainer(make, ctx) as trainer:
        _adapter.round_length(ctx)
        return TrainerWeights(trainer.model).shared()


def _train(make: Make, model: Any, ctx: Context) -> Update | None:
    with _trainer(make, ctx) as trainer:
        weights, saved = TrainerWeights(trainer.model), _adapter.load_state(ctx, _NAME)
        weights.load(model)
        base = weights.checked_base(saved.get("base"))
        training = TrainerRound(trainer, ctx, saved)
        samples, metrics = _adapter.pooled(*training.run())
        if not samples:
            return None
        state = training.save() | {
            "base": base,
            "round_without_evaluation": None if _has_evaluation(trainer) else ctx.round,
        }
        _adapter.save_state(ctx, _NAME, state)
        return Update(weights.shared(), samples, metrics)


def _evaluate(make: Make, model: Any, ctx: Context) -> Score | None:
    saved = _adapter.load_state(ctx, _NAME)
    # `make` may be slow, and this round's training has shown that there is nothing to evaluate.
    if saved.get("round_without_evaluation") == ctx.round:
        return None
    with _trainer(make, ctx) as trainer:
        if not _has_evaluation(trainer):
            return None
        weights = TrainerWeights(trainer.model)
        weights.load(model)
        weights.checked_base(saved.get("base"))
        restore_progress(trainer, saved)
        counts, loop = [], trainer.evaluation_loop

        def counting_loop(*arguments: Any, **options: Any) -> Any:
            output = loop(*arguments, **options)
            counts.append(output.num_samples)
            return output

        trainer.evaluation_loop = counting_loop
        _adapter.seed_for_training(ctx)
        # This option would multiply a loss that is a batch's mean by the number of processes.
        with _adapter.replaced(trainer.args, "average_tokens_across_devices", False):
            evaluated = trainer.evaluate()
        metrics = {
            name.removeprefix("eval_"): value
            for name, value in evaluated.items()
            if name not in _PROGRESS and not name.endswith(_TIMINGS)
        }
        # A subclass may evaluate without that loop.
        data = trainer.eval_dataset
        samples = sum(counts or map(len, data.values() if isinstance(data, dict) else [data]))
        return Score(samples, metrics) if samples else None


def _has_evaluation(trainer: Any) -> bool:
    data = trainer.eval_dataset
    return data is not None and not (isinstance(data, Sized) and len(data) == 0)


def _export(make: Make, model: Any, folder: Path, ctx: Context) -> None:
    with _trainer(make, ctx) as trainer:
        weights = TrainerWeights(trainer.model)
        weights.load(model)
        weights.export(folder)
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def _trainer(make: Make, ctx: Context) -> Iterator[Any]:
    """The Trainer from `make`, which writes, prints and reports nothing."""
    import torch
    import transformers

    if not hasattr(transformers.Trainer, "_run_epoch"):
        raise BadValue(f"the adapter does not know transformers {transformers.__version__}")
    _adapter.old_trainers.free()
    with contextlib.ExitStack() as undo:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            undo.callback(transformers.logging.enable_progress_bar)
        if _adapter.process_count() > 1 and not torch.accelerator.is_available():
            # Accelerate would otherwise ignore the other processes, and train each one alone.
            undo.enter_context(_adapter.environment_restored("ACCELERATE_USE_CPU"))
            os.environ["ACCELERATE_USE_CPU"] = "true"
        made: list[Any] = []
        constructor = _quiet_constructor(transformers.Trainer.__init__, made, ctx)
        with _adapter.replaced(transformers.Trainer, "__init__", constructor):
            trainer = _adapter.call_make(make, ctx)
        if not isinstance(trainer, transformers.Trainer):
            raise BadValue(f"make(ctx) must give a Trainer, not {type(trainer).__name__}")
        if trainer not in made:
            raise BadValue("make(ctx) must make a new Trainer each time: keep none in ctx.cache")
        if trainer.state.global_step:
            raise BadValue("make(ctx) must not call trainer.train(): each round does that")
        _adapter.old_trainers.add(trainer.model)
        _check_supported(trainer, ctx)
        unwanted = (
            transformers.EarlyStoppingCallback,
            transformers.PrinterCallback,
            transformers.ProgressCallback,
        )
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [
            it
            for it in callbacks
            if not isinstance(it, unwanted)
            and not type(it).__module__.startswith(
                ("transformers.integrations", "transformers.utils.notebook")
            )
        ]
        # Otherwise `train` would make the model again, in place of the round's.
        trainer.model_init = None
        undo.callback(FrozenParameters(trainer.model).load)
        try:
            yield trainer
        finally:
            # The model may be in `ctx.cache`. If it stayed marked as prepared, the next Trainer
            # would give it neither mixed precision nor the other processes' gradients.
            trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
            vars(trainer.model).pop("_is_accelerate_prepared", None)


def _quiet_constructor(construct: Any, made: list[Any], ctx: Context) -> Any:
    """A `Trainer.__init__` that changes the arguments first, so it makes no folder or Hub call."""
    import transformers

    @functools.wraps(construct)
    def quietly(
        trainer: Any, model: Any = None, args: Any = None, *more: Any, **named: Any
    ) -> None:
        args = transformers.TrainingArguments() if args is None else args
        args.report_to, args.push_to_hub, args.disable_tqdm = [], False, True
        args.save_strategy = type(args.save_strategy).NO
        args.load_best_model_at_end = args.enable_jit_checkpoint = False
        # These would convert a model that is in `ctx.cache` for good.
        args.bf16_full_eval = args.fp16_full_eval = False
        args.dataloader_pin_memory &= args.device.type != "cpu"
        # The coordinator has no data, and a Trainer that is to evaluate would insist on some.
        strategy = type(args.eval_strategy).NO if ctx.is_coordinator else args.eval_strategy
        with (
            _adapter.replaced(args, "output_dir", os.curdir),
            _adapter.replaced(args, "eval_strategy", strategy),
        ):
            construct(trainer, model, args, *more, **named)
        if _adapter.is_secret(ctx):
            # The constructor has seeded every generator, and the rest of `make` may draw noise.
            _adapter.seed_for_training(ctx)
        made.append(trainer)

    return quietly


def _check_supported(trainer: Any, ctx: Context) -> None:
    args = trainer.args
    is_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    if args.deepspeed or args.fsdp or is_sharded:
        raise BadValue(
            "DeepSpeed, FSDP and sharded models are not supported: each process must hold the "
            "whole model and optimiser"
        )
    if args.auto_find_batch_size:
        raise BadValue("auto_find_batch_size is not supported: it would restart a round half-way")
    if ctx.client is not None and args.world_size != _adapter.process_count():
        raise BadValue(
            f"this client is {_adapter.process_count()} processes, but its Trainer counts "
            f"{args.world_size}: make the TrainingArguments in make, with use_cpu=True if the "
            "device can't be shared"
        )
    _adapter.check_device(args.device, ctx, "a Trainer takes the first of CUDA_VISIBLE_DEVICES")
