"""Makes an app of a Lightning trainer, module and data module."""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from redpoll._app import App, Context
from redpoll._errors import BadValue
from redpoll._on_import import OnImport
from redpoll._update import Score, Update
from redpoll.compat import _adapter
from redpoll.compat._adapter import Make
from redpoll.compat._batches import batch_size
from redpoll.compat._lightning_metrics import as_numbers
from redpoll.compat._lightning_round import LightningRound, restore_others, restore_progress
from redpoll.compat._parameters import FrozenParameters, as_tensors

__all__ = ["app"]

_NAME = "lightning"

# Lightning is published twice, with classes of its own in each. These are the packages' loggers.
_PACKAGES = {
    "lightning.pytorch": ("lightning.pytorch", "lightning.fabric"),
    "pytorch_lightning": ("pytorch_lightning", "lightning_fabric"),
}
# The run itself checkpoints, shows progress and stops early.
_DROPPED_CALLBACKS = ("Checkpoint", "EarlyStopping", "ModelSummary", "ProgressBar")
# These change the model or the optimiser in ways that a new trainer could not go on from.
_REFUSED_CALLBACKS = (
    "BaseFinetuning",
    "BatchSizeFinder",
    "LearningRateFinder",
    "ModelPruning",
    "StochasticWeightAveraging",
    "WeightAveraging",
)


def app(make: Callable[[Context], Any], *, version: str = "1", name: str | None = None) -> App:
    """Returns an `App` that trains with Lightning.

    In each round, a client trains for the `steps` or `epochs` in the run's config; by default for
    one epoch.

    Args:
        make: `make(ctx)` returns a new `(trainer, module, datamodule)` each time. It is also called
            on the coordinator. In place of the data module, it may return None or a loader for
            training. The trainer's `max_steps` or `max_epochs` is the length of the schedule over
            all rounds.
        version: As for `App`.
        name: As for `App`.
    """
    return _adapter.app(
        make, version, name, init=_init, train=_train, evaluate=_evaluate, export=_export
    )


class _Parts(NamedTuple):
    package: Any
    trainer: Any
    module: Any
    data: Any

    def has_validation(self) -> bool:
        def defines(owner: Any, name: str) -> bool:
            return bool(self.package.utilities.model_helpers.is_overridden(name, owner))

        has_datamodule = isinstance(self.data, self.package.LightningDataModule)
        source = self.data if has_datamodule else self.module
        return defines(self.module, "validation_step") and defines(source, "val_dataloader")


def _init(make: Make, ctx: Context) -> Any:
    with _parts(make, ctx) as parts:
        _adapter.round_length(ctx)
        return _built(parts).state_dict()


def _train(make: Make, model: Any, ctx: Context) -> Update | None:
    with _parts(make, ctx) as parts, contextlib.ExitStack() as undo:
        _load_when_built(parts, model)
        saved = _adapter.load_state(ctx, _NAME)
        training = LightningRound(parts.package, parts.trainer, ctx, saved, undo)
        samples, metrics = _adapter.pooled(*training.run(parts.module, parts.data))
        if not samples:
            return None
        state = training.save() | {
            "round_without_evaluation": None if parts.has_validation() else ctx.round
        }
        _adapter.save_state(ctx, _NAME, state)
        return Update(parts.module.state_dict(), samples, metrics)


def _evaluate(make: Make, model: Any, ctx: Context) -> Score | None:
    # `make` may be slow, and this round's training has shown that there is nothing to validate.
    saved = _adapter.load_state(ctx, _NAME)
    if saved.get("round_without_evaluation") == ctx.round:
        return None
    with _parts(make, ctx) as parts, contextlib.ExitStack() as undo:
        if not parts.has_validation():
            return None
        package, trainer, module, data = parts
        datamodule = data if isinstance(data, package.LightningDataModule) else None
        for owner in [module] if datamodule is None else [module, datamodule]:
            # Many a `setup` knows only "fit", and that stage must prepare the validation data too.
            undo.enter_context(_adapter.replaced(owner, "setup", _for_fitting(owner.setup)))
        _load_when_built(parts, model)
        restore_progress(trainer, saved)
        sizes: list[int] = []

        def count(_: Any, __: Any, batch: Any, index: int, loader: int = 0) -> None:
            loaders = trainer.validate_loop._combined_loader.flattened
            sizes.append(batch_size(batch, loaders[loader], index))

        counter = package.callbacks.LambdaCallback(
            setup=lambda *_, **__: restore_others(package, trainer, saved),
            on_validation_start=lambda *_: _adapter.seed_for_training(ctx),
            on_validation_batch_start=count,
        )
        trainer.callbacks.append(counter)
        trainer.validate(module, datamodule=datamodule, verbose=False)
        samples, metrics = _adapter.pooled(sum(sizes), as_numbers(trainer.callback_metrics))
        return Score(samples, metrics) if samples else None


def _export(make: Make, model: Any, folder: Path, ctx: Context) -> None:
    with _parts(make, ctx) as parts:
        _load(_built(parts), model)
        parts.trainer.save_checkpoint(folder / "model.ckpt", weights_only=True)


def _for_fitting(setup: Any) -> Any:
    return lambda stage: setup(stage="fit")


def _built(parts: _Parts) -> Any:
    """The module with all its layers, in the trainer's precision, without any data."""
    module = parts.module
    module.trainer = parts.trainer
    parts.trainer.strategy.connect(module)
    parts.package.trainer.call._call_configure_model(parts.trainer)
    # `setup` often reads a site's data, so it is called only if it must be what makes the layers.
    if not list(module.parameters()):
        module.setup(stage="fit")
    return parts.trainer.precision_plugin.convert_module(module)


def _load_when_built(parts: _Parts, model: Any) -> None:
    """Loads `model` after the module's `setup` and `configure_model`, and before its optimiser."""
    strategy, setup = parts.trainer.strategy, parts.trainer.strategy.setup

    def load_and_setup(trainer: Any) -> None:
        _load(strategy.precision_plugin.convert_module(parts.module), model)
        setup(trainer)

    strategy.setup = load_and_setup


def _load(module: Any, model: Any) -> None:
    module.load_state_dict(as_tensors(model), strict=module.strict_loading)


@contextlib.contextmanager
def _parts(make: Make, ctx: Context) -> Iterator[_Parts]:
    """What `make` gives, with a trainer that writes, prints and reports nothing."""
    _adapter.old_trainers.free()
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as after_make:
        # Lightning deletes WORLD_SIZE when it has trained, and `seed_everything` sets the others.
        names = ("WORLD_SIZE", "PL_GLOBAL_SEED", "PL_SEED_WORKERS")
        undo.enter_context(_adapter.environment_restored(*names))
        undo.enter_context(warnings.catch_warnings())
        made: list[tuple[Any, Any]] = []

        def prepare(package: Any) -> None:
            for logger in map(logging.getLogger, _PACKAGES[package.__name__]):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(max(logger.level, logging.WARNING))
            # These are tips for one long run, which each round would repeat.
            tips = package.utilities.warnings.PossibleUserWarning
            warnings.simplefilter("ignore", tips)
            # Lightning's own use of PyTorch, about which the user can do nothing.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            constructor = _constructor(package, made)
            after_make.enter_context(_adapter.replaced(package.Trainer, "__init__", constructor))

        with OnImport(dict.fromkeys(_PACKAGES, prepare)):
            parts = _checked(_adapter.call_make(make, ctx), made)
        after_make.close()
        # With several processes, Lightning would seed every generator from this again.
        os.environ.pop("PL_GLOBAL_SEED", None)
        _adapter.old_trainers.add(parts.module)
        undo.callback(FrozenParameters(parts.module).load)
        _check_strategy(parts, ctx)
        _filter_callbacks(parts)
        parts.trainer.num_sanity_val_steps = 0
        yield parts


def _constructor(package: Any, made: list[tuple[Any, Any]]) -> Any:
    """A `Trainer.__init__` without loggers, and with a device for each process of the client."""
    construct, count = package.Trainer.__init__, _adapter.process_count()

    @functools.wraps(construct)
    def fitted(trainer: Any, **options: Any) -> None:
        if options.get("devices", "auto") in ("auto", 1, "1", -1):
            options["devices"] = count
        strategy = options.get("strategy")
        is_ddp = type(strategy) is package.strategies.DDPStrategy or str(strategy).startswith("ddp")
        if is_ddp and count == 1 and options["devices"] == 1:
            # With one process, DDP would open a port and change the environment for nothing.
            options["strategy"] = "auto"
        if options.get("logger") is not False and not options.get("barebones"):
            # A module may use `self.logger`, and some callbacks insist on one.
            options["logger"] = package.loggers.logger.DummyLogger()
        construct(trainer, **options)
        made.append((package, trainer))

    return fitted


def _checked(given: Any, made: list[tuple[Any, Any]]) -> _Parts:
    import torch

    if not isinstance(given, tuple | list) or len(given) != 3:
        raise BadValue(
            f"make(ctx) must give (trainer, module, datamodule), not {type(given).__name__}"
            + (f" of {len(given)}" if isinstance(given, tuple | list) else "")
        )
    trainer, module, data = given
    package = next((package for package, it in made if it is trainer), None)
    if package is None and any(it is part for _, it in made for part in given):
        raise BadValue("make(ctx) must give (trainer, module, datamodule), in that order")
    if package is None:
        raise BadValue(
            "make(ctx) must give (trainer, module, datamodule) with a Trainer that it has just "
            "made: keep none in ctx.cache"
        )
    if trainer.global_step:
        raise BadValue("make(ctx) must not call trainer.fit(): each round does that")
    if isinstance(module, type):
        raise BadValue(f"make(ctx) gave the class {module.__name__}: give {module.__name__}(...)")
    if isinstance(data, torch.utils.data.Dataset) and not hasattr(data, "__iter__"):
        raise BadValue(f"make(ctx) gave a {type(data).__name__}: wrap it in a DataLoader")
    if not isinstance(getattr(module, "_orig_mod", module), package.LightningModule):
        raise BadValue(
            f"make(ctx) gave a trainer from {package.__name__}, so the module must be a "
            f"LightningModule from there too, which {type(module).__name__} is not"
        )
    return _Parts(package, trainer, package.utilities.compile._maybe_unwrap_optimized(module), data)


def _check_strategy(parts: _Parts, ctx: Context) -> None:
    trainer, strategies = parts.trainer, parts.package.strategies
    strategy = trainer.strategy
    is_ddp = isinstance(strategy, strategies.DDPStrategy) and strategy._start_method == "popen"
    is_whole = is_ddp and not isinstance(strategy, strategies.DeepSpeedStrategy)
    if not (is_whole or isinstance(strategy, strategies.SingleDeviceStrategy)):
        raise BadValue(
            f"this {type(strategy).__name__} is not supported: each process must hold the whole "
            'model and optimiser, and Redpoll must start it. Use strategy="auto" or "ddp"'
        )
    if trainer.fast_dev_run:
        raise BadValue("fast_dev_run is not supported: use --config steps=1")
    if trainer.reload_dataloaders_every_n_epochs > 1:
        raise BadValue(
            "reload_dataloaders_every_n_epochs must be 0 or 1: no loader outlasts a round"
        )
    if ctx.client is not None and trainer.world_size != _adapter.process_count():
        raise BadValue(
            f"make's trainer is for {trainer.world_size} processes, but this client is "
            f"{_adapter.process_count()}: leave out devices and num_nodes, and use --processes"
        )
    _adapter.check_device(strategy.root_device, ctx, "choose its accelerator and devices by that")


def _filter_callbacks(parts: _Parts) -> None:
    package, trainer = parts.package, parts.trainer
    dropped, refused = (
        tuple(getattr(package.callbacks, name) for name in names if name in vars(package.callbacks))
        for names in (_DROPPED_CALLBACKS, _REFUSED_CALLBACKS)
    )
    connector = trainer._callback_connector
    attach = connector._attach_model_callbacks

    # The module's `configure_callbacks` adds more when the trainer starts.
    def attach_and_filter() -> None:
        attach()
        for callback in trainer.callbacks:
            if isinstance(callback, refused):
                raise BadValue(
                    f"{type(callback).__name__} is not supported: what it does to the model or "
                    "the optimiser can't be carried from round to round"
                )
        trainer.callbacks = [it for it in trainer.callbacks if not isinstance(it, dropped)]

    connector._attach_model_callbacks = attach_and_filter
