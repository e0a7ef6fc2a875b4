"""Calls a hook so that it does the same in any process: seeded, and with a set count of threads."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import io
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from redpoll._app import Context

# A worker's generators are ours to seed. Those of the user's own process are put back afterwards.
in_worker = False


def print_by_line() -> None:
    """Keeps Python's output in order with that of Rust and of other processes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def call(
    hook: Callable[..., Any], arguments: tuple[Any, ...], ctx: Context, threads: int | None
) -> Any:
    if in_worker:
        return _seeded(hook, arguments, ctx, _seed_torch)
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        if threads is not None:
            undo.enter_context(_thread_pools(len(sys.modules)).limit(limits=threads))

        def prepare(torch: Any, seed: int) -> None:
            undo.enter_context(_borrowed(torch, threads))
            _seed_torch(torch, seed)

        return _seeded(hook, arguments, ctx, prepare)


def _seeded(
    hook: Callable[..., Any],
    arguments: tuple[Any, ...],
    ctx: Context,
    prepare: Callable[[Any, int], None],
) -> Any:
    random.seed(ctx.seed)
    np.random.seed(ctx.seed)
    if (torch := sys.modules.get("torch")) is not None:
        prepare(torch, ctx.seed)
        return hook(*arguments, ctx)
    watcher = _TorchWatcher(lambda torch: prepare(torch, ctx.seed))
    sys.meta_path.insert(0, watcher)
    try:
        return hook(*arguments, ctx)
    finally:
        watcher.stop()


@functools.cache
def _has_accelerator(torch: Any) -> bool:
    return not hasattr(torch, "accelerator") or bool(torch.accelerator.is_available())


def _seed_torch(torch: Any, seed: int) -> None:
    # Seeding every kind of device takes longer than all the rest of a call.
    (torch if _has_accelerator(torch) else torch.default_generator).manual_seed(seed)


@contextlib.contextmanager
def _borrowed(torch: Any, threads: int | None) -> Iterator[None]:
    state, before = torch.get_rng_state(), torch.get_num_threads()
    if threads not in (None, before):
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_rng_state(state)
        if threads not in (None, before):
            torch.set_num_threads(before)


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Finding the math libraries is slow, so it is done again only after an import."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


class _TorchWatcher(importlib.abc.MetaPathFinder):
    """Prepares PyTorch if a hook imports it. Else each worker's first call would go unseeded."""

    def __init__(self, prepare: Callable[[ModuleType], None]) -> None:
        self._prepare: Callable[[ModuleType], None] | None = prepare
        self._searching = False

    def stop(self) -> None:
        self._prepare = None
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                # The import itself must not use up the hook's random numbers.
                states = random.getstate(), np.random.get_state(legacy=False)
                execute(module)
                random.setstate(states[0])
                np.random.set_state(states[1])
                if self._prepare is not None:
                    self._prepare(module)

            spec.loader.exec_module = execute_and_prepare  # type: ignore[method-assign]
        return spec
