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
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        if name := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"a whole pickled module or object ({name[1]}), never loaded: {_SAVE_WEIGHTS}"
            ) from None
        raise ValueError("not a PyTorch checkpoint of weights, or a damaged one") from None
    except Exception as error:
        if "torchscript" in str(error).lower():
            raise ValueError(f"a TorchScript program, never loaded: {_SAVE_WEIGHTS}") from None
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"truncated or damaged; PyTorch says: {reason}") from None


def save(model: Any, descriptor: int) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        try:
            torch.save(model, file)
        except RuntimeError as error:
            # PyTorch buries a failed write under an error of its own.
            raise error.__context__ or error from None
