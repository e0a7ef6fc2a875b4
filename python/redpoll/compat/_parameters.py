"""A PyTorch module's parameters under an adapter: which are loaded, sent and frozen."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from redpoll._errors import BadValue


def as_tensors(model: Any) -> Any:
    """The model as a state dict. One that the run has read from a file holds NumPy's arrays."""
    import torch

    if not isinstance(model, Mapping):
        raise BadValue(f"the run's model must be a state dict, not {type(model).__name__}")
    # A shallow copy keeps the state dict's `_metadata`.
    tensors: Any = copy.copy(model)
    for name, array in model.items():
        if isinstance(array, np.ndarray) and not name.endswith("_extra_state"):
            if array.dtype.name == "bfloat16":
                tensors[name] = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            else:
                tensors[name] = torch.from_numpy(array)
    return tensors


def check_all_are_sent(optimizers: Iterable[Any], module: Any) -> None:
    """Refuses parameters that each round would train, and then forget."""
    own = set(map(id, module.parameters()))
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for x in (x for group in groups for x in group["params"]):
        if x.requires_grad and id(x) not in own:
            raise BadValue(
                f"the optimiser trains a tensor of shape {list(x.shape)} that is no parameter of "
                "the model, and would be lost after each round: make it one"
            )


class FrozenParameters:
    """Which of a module's parameters are frozen. A callback may change that while it trains."""

    def __init__(self, module: Any) -> None:
        self._first = {name: (x, x.requires_grad) for name, x in module.named_parameters()}

    def changes(self) -> list[str]:
        return [name for name, (x, first) in self._first.items() if x.requires_grad != first]

    def load(self, changes: Iterable[str] = ()) -> None:
        """Sets each parameter as it was at first, except for those named."""
        changed = set(changes)
        for name, (x, first) in self._first.items():
            x.requires_grad = first != (name in changed)
