"""Checkpoint files."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal

from redpoll import _native


def load(
    path: str | PathLike[str],
    *,
    framework: Literal["numpy", "torch", "jax"] | None = None,
    entry: str | None = None,
) -> Any:
    """Reads a model from a checkpoint.

    Args:
        path: A safetensors, npz, npy or PyTorch file, or a Hugging Face folder or index.
        framework: The library whose arrays to return. By default, a PyTorch file gives PyTorch
            tensors, and the other formats give NumPy arrays.
        entry: Where the weights are in a PyTorch file, such as `"ema"`. A path of the form
            `FILE#ENTRY` says the same.
    """
    return _native.load(path, framework, entry)


def save(
    model: Any, path: str | PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes `model` to `path`, in the format that the path's extension names.

    If the write fails, the old file stays. Only safetensors files keep `metadata`.
    """
    _native.save(model, path, None if metadata is None else dict(metadata))
