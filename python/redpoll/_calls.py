"""Calls a hook so that it does the same in any process: seeded, and with a set count of threads."""

import contextlib
import functools
import io
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from redpoll import _native, _secret_seed
from redpoll._app import Context
from redpoll._errors import BadValue
from redpoll._on_import import OnImport
from redpoll._server import Replies, Server

# In a worker process the global generators may be left seeded. In the user's own process their
# states are restored after each hook.
in_worker = False


def print_by_line() -> None:
    """Keeps Python's output in order with that of Rust and of other processes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def call(
    hook: Callable[..., Any],
    arguments: tuple[Any, ...],
    ctx: Context,
    threads: int | None,
    seeding: str = "public",
) -> Any:
    """Calls `hook(*arguments, ctx)` with the global generators seeded.

    `seeding` is "public", "secret", or "automatic": secret if the app uses a privacy library.
    """
    if in_worker:
        return _seeded(hook, arguments, ctx, seeding, lambda torch: None)
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        if threads is not None:
            undo.enter_context(_thread_pools(len(sys.modules)).limit(limits=threads))
        return _seeded(
            hook,
            arguments,
            ctx,
            seeding,
            lambda torch: undo.enter_context(_torch_restored(torch, threads)),
        )


def call_round(hook: Callable[..., Any], model: Any, native: _native.Server) -> Any:
    """Calls a round hook, seeded as the other hooks are."""
    server, has_succeeded = Server(native), False
    try:
        result = call(lambda _: hook(model, server), (), Context(seed=server.seed), None)
        if isinstance(result, Replies):
            raise BadValue("the app's round returned Replies, not a model: take their aggregate()")
        has_succeeded = True
    finally:
        server._end(has_succeeded)
    return result


def _seeded(
    hook: Callable[..., Any],
    arguments: tuple[Any, ...],
    ctx: Context,
    seeding: str,
    save_torch_state: Callable[[Any], None],
) -> Any:
    def wants_secret() -> bool:
        return seeding != "public" and _secret_seed.is_needed

    _secret_seed.is_needed |= seeding == "secret"

    # Every process must split the data alike, so `setup` keeps its public seed.
    is_setup = ctx.client is None

    def prepare_torch(torch: Any) -> None:
        save_torch_state(torch)
        if wants_secret() and not is_setup:
            _secret_seed.fill_torch(torch)
        else:
            seed_torch(torch, ctx.seed)

    if wants_secret() and not is_setup:
        _secret_seed.fill_python_and_numpy()
    else:
        random.seed(ctx.seed)
        np.random.seed(ctx.seed)
    libraries = {} if seeding == "public" else _secret_seed.LIBRARIES
    with OnImport({"torch": prepare_torch, **({} if is_setup else libraries)}):
        try:
            result = hook(*arguments, ctx)
        finally:
            if ctx._private is not None:
                ctx._private._end()
    if is_setup:
        # The app's functions are not seeded, so they must not inherit the public seed's state.
        with OnImport(libraries):
            if wants_secret():
                _secret_seed.fill()
    elif wants_secret():
        _secret_seed.warn_if_seeded_again()
    return result


@functools.cache
def _has_accelerator(torch: Any) -> bool:
    return not hasattr(torch, "accelerator") or bool(torch.accelerator.is_available())


def seed_torch(torch: Any, seed: int) -> None:
    # Seeding every kind of device takes longer than all the rest of a call.
    (torch if _has_accelerator(torch) else torch.default_generator).manual_seed(seed)


@contextlib.contextmanager
def _torch_restored(torch: Any, threads: int | None) -> Iterator[None]:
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
    """Finding the math libraries is slow. It is repeated only when the count `modules` changes."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
