"""The `_metadata` of PyTorch's state dicts, by which modules know the version of their entries."""

from collections.abc import Mapping
from typing import Any


def plain_metadata(metadata: Any) -> dict[str, dict[str, Any]] | None:
    """Each module's numbers and strings, its version among them."""
    if not isinstance(metadata, Mapping):
        return None
    return {
        str(module): {str(k): v for k, v in entries.items() if isinstance(v, int | float | str)}
        for module, entries in metadata.items()
        if isinstance(entries, Mapping)
    }
