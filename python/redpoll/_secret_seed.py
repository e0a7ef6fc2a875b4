"""Fills the global generators from secret entropy, so that nobody can repeat a client's noise."""

import functools
import logging
import os
import random
import secrets
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from redpoll._errors import RunError

# Python, NumPy and PyTorch all use the Mersenne Twister, whose state has this many 32-bit words.
_WORDS = 624
# In PyTorch's state the words take 64 bits each, and come after the seed and the counters.
_TORCH_WORDS = slice(24, 24 + 8 * _WORDS)
_TORCH_STATE_BYTES = 5056

_log = logging.getLogger("redpoll")
# Whether this process got `--secret-seed`, or has seen a library for differential privacy. It is
# never reset.
is_needed = False
_torch_seed: int | None = None


def fill() -> None:
    """Fills the generators of Python and NumPy, and of PyTorch if that is imported."""
    fill_python_and_numpy()
    if (torch := sys.modules.get("torch")) is not None:
        fill_torch(torch)


def fill_python_and_numpy() -> None:
    random.seed(os.urandom(4 * _WORDS))
    np.random.seed(_secret_words())


def fill_torch(torch: Any) -> None:
    global _torch_seed
    # A GPU's generator uses all 64 bits of a seed. The CPU's keeps only 32, which can be searched.
    _torch_seed = secrets.randbits(64)
    torch.manual_seed(_torch_seed)
    state = torch.get_rng_state()
    state_bytes = bytearray(state.tolist())
    first_word = int.from_bytes(state_bytes[_TORCH_WORDS][:8], sys.byteorder)
    if len(state_bytes) != _TORCH_STATE_BYTES or first_word != _torch_seed % 2**32:
        raise RunError(f"--secret-seed does not know the generator of PyTorch {torch.__version__}")
    state_bytes[_TORCH_WORDS] = _secret_words().astype(np.uint64).tobytes()
    torch.set_rng_state(torch.frombuffer(state_bytes, dtype=torch.uint8))


def _secret_words() -> Any:
    return np.frombuffer(os.urandom(4 * _WORDS), np.uint32)


def warn_if_seeded_again() -> None:
    """Warns if a hook has seeded PyTorch itself. The other generators don't reveal that."""
    torch = sys.modules.get("torch")
    if torch is not None and _torch_seed not in (None, torch.initial_seed()):
        _say_once(
            "warning: the app seeds PyTorch itself, which undoes --secret-seed. "
            "Whoever knows that seed can cancel the noise that is drawn after it"
        )


@functools.cache
def _say_once(message: str) -> None:
    _log.warning("%s", message)


def _turn_on(library: str) -> None:
    global is_needed
    if not is_needed:
        is_needed = True
        fill()
        _say_once(
            f"note: --secret-seed is on, since the app uses {library}. "
            "Its results now differ from run to run"
        )


@functools.cache
def _watch_flower(module: ModuleType) -> None:
    """Importing Flower imports its `LocalDpMod`, so only a call shows that the app uses it.

    The mod draws its noise after the app has trained, and the app may have seeded NumPy.
    """
    call = module.LocalDpMod.__call__

    @functools.wraps(call)
    def secretly(mod: Any, msg: Any, ctxt: Any, call_next: Callable[[Any, Any], Any]) -> Any:
        def train_and_fill(message: Any, context: Any) -> Any:
            reply = call_next(message, context)
            fill_python_and_numpy()
            return reply

        _turn_on("Flower's LocalDpMod")
        return call(mod, msg, ctxt, train_and_fill)

    module.LocalDpMod.__call__ = secretly


# What to do on a device when each of these modules is imported.
LIBRARIES: dict[str, Callable[[ModuleType], None]] = {
    "opacus": lambda _: _turn_on("Opacus"),
    "flwr.client.mod.localdp_mod": _watch_flower,
    "flwr.clientapp.mod.localdp_mod": _watch_flower,
}
