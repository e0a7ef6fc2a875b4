"""The files of `torch.save`, read with `weights_only=True`, so that none of their code runs."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

# Where training scripts put the weights, beside such things as the epoch and the optimiser.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_OLD_FORMAT = b"\x80\x02\x8a\x0a"
_SAVE_WEIGHTS = "save its weights with torch.save(model.state_dict(), PATH)"


class _Inert:
    """Stands in for any class or function that a file names, such as `argparse.Namespace`."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


def load(path: Path) -> Any:
    found = _unpickle(path)
    for _ in range(3):
        wrapped = [key for key in _WRAPPERS if isinstance(found, Mapping) and key in found]
        inner = [
            key for key in wrapped if isinstance(found[key], Mapping | _Inert | torch.nn.Module)
        ]
        if not inner:
            break
        found = found[inner[0]]
    if isinstance(found, _Inert | torch.nn.Module):
        name = type(found).__name__
        raise ValueError(
            f"a whole pickled module or object ({name}), never loaded: {_SAVE_WEIGHTS}"
        )
    if isinstance(found, Mapping) and (
        nested := [k for k in found if isinstance(found[k], Mapping)]
    ):
        raise ValueError(
            f"it holds dicts ({', '.join(map(str, nested[:5]))}), and none is called "
            f"state_dict or model: {_SAVE_WEIGHTS}"
        )
    return found


def _unpickle(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        stand_ins = [(type(name, (_Inert,), {}), name) for name in names]
        mapped = is_zip and _is_uncompressed(path)
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:
        raise ValueError(_reason(error, path)) from None


def _is_uncompressed(path: Path) -> bool:
    """PyTorch would map compressed bytes as if they were the elements."""
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if "/data/" in entry.filename]
    return all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)


def _reason(error: Exception, path: Path) -> str:
    text = str(error)
    if name := re.search(r"GLOBAL (\S+)", text):
        return f"a whole pickled module or object ({name[1]}), never loaded: {_SAVE_WEIGHTS}"
    if "torchscript" in text.lower():
        return f"a TorchScript program, never loaded: {_SAVE_WEIGHTS}"
    with path.open("rb") as file:
        start = file.read(4)
    if start == _OLD_FORMAT and "zipfile format" in text:
        return (
            "the format from before PyTorch 1.6, which this PyTorch can't read safely. If you "
            "trust the file, convert it:\n  torch.save(torch.load(PATH, weights_only=False), PATH)"
        )
    if start != _OLD_FORMAT and not start.startswith(b"PK"):
        return "not a file of torch.save"
    if isinstance(error, pickle.UnpicklingError):
        return f"it is damaged, or holds objects that are never loaded: {_SAVE_WEIGHTS}"
    return "truncated or damaged; PyTorch says: " + (text.partition("\n")[0] or repr(error))


def save(model: Any, descriptor: int) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        try:
            torch.save(model, file)
        except RuntimeError as error:
            # PyTorch wraps the `OSError` of a failed write in an error of its own.
            raise error.__context__ or error from None
