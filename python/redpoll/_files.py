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
    """Reads a safetensors, npz, npy or PyTorch file, or a Hugging Face folder or index.

    Without `framework`, PyTorch's files give its tensors and the others give NumPy's arrays.
    `entry` names where in a PyTorch file the weights are, such as `"ema"`. So does `FILE#ENTRY`.
    """
    return _native.load(path, framework, entry)


def save(
    model: Any, path: str | PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes `model` in the format of the path's extension. A failure leaves the old file.

    Only safetensors files keep `metadata`.
    """
    _native.save(model, path, None if metadata is None else dict(metadata))
