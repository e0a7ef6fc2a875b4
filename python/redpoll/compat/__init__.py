"""Other tools' interfaces, so that their users move over by changing an import."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports a module on first use, so that `redpoll.compat.lightning` needs no import line."""
    if name not in ("flower", "lightning", "scarlet", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
