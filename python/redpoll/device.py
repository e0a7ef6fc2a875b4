"""Names for hardware, with DLPack's codes. They describe and select it, and load no driver."""

import importlib
import sys
from dataclasses import dataclass, field
from types import ModuleType

from redpoll import _checks, _native

__all__ = [
    "Device",
    "cl",
    "cpu",
    "cuda",
    "current",
    "device",
    "ext_dev",
    "gpu",
    "hexagon",
    "metal",
    "mtl",
    "opencl",
    "rocm",
    "vpi",
    "vulkan",
    "webgpu",
]


@dataclass(frozen=True, repr=False)
class Device:
    """One piece of hardware. As a string it is `cuda:0`."""

    kind: str
    """By its main name: `gpu`, `cl` and `mtl` become `cuda`, `opencl` and `metal`."""
    index: int = 0
    """Its index among the devices of its kind."""
    code: int = field(init=False)
    """DLPack's code for its kind."""

    def __post_init__(self) -> None:
        name = f"{_checks.text('kind', self.kind)}:{_checks.count('index', self.index)}"
        fields = zip(("kind", "code", "index"), _native.parse_device(name), strict=True)
        for key, value in fields:
            object.__setattr__(self, key, value)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"device('{self}')"

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.code, self.index


def device(name: str | Device, index: int | None = None) -> Device:
    """The device called `cuda:1`, or `cuda` and 1. Without an index, the first of its kind."""
    text = str(name) if isinstance(name, Device) else _checks.text("a device", name)
    kind, _, own = _native.parse_device(text)
    return Device(kind, own if index is None else index)


def current() -> str:
    """In a function that a worker serves: what to compute on, as PyTorch's `.to()` takes it."""
    return _native.current_device()


@dataclass(frozen=True)
class _Kind:
    name: str

    def __call__(self, index: int = 0) -> Device:
        return Device(self.name, index)


cpu = _Kind("cpu")
cuda = gpu = _Kind("cuda")
opencl = cl = _Kind("opencl")
metal = mtl = _Kind("metal")
rocm = _Kind("rocm")
vpi = _Kind("vpi")
vulkan = _Kind("vulkan")
ext_dev = _Kind("ext_dev")
hexagon = _Kind("hexagon")
webgpu = _Kind("webgpu")


class _Callable(ModuleType):
    """Lets `redpoll.device("cuda:0")` work as `torch.device` does."""

    __call__ = staticmethod(device)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        # cloudpickle pickles this module with any hook that uses `ctx.device`, and can't handle a
        # subclass of `ModuleType` by itself.
        return importlib.import_module, (__name__,)


sys.modules[__name__].__class__ = _Callable
