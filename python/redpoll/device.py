"""Names for hardware, with DLPack's codes. They describe and select a device, and load no driver.

You can call the module itself: `redpoll.device("cuda:0")` and `redpoll.device.cuda(0)` return the
same `Device`.
"""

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
    """One piece of hardware. Its string form is like `cuda:0`."""

    kind: str
    """The main name of the device's kind. The aliases `gpu`, `cl` and `mtl` become `cuda`, `opencl`
    and `metal`."""
    index: int = 0
    """The device's index among the devices of its kind."""
    code: int = field(init=False)
    """DLPack's code for the device's kind."""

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
    """Returns the device that `device("cuda:1")` or `device("cuda", 1)` names.

    Without an index, it is the first device of its kind.
    """
    text = str(name) if isinstance(name, Device) else _checks.text("a device", name)
    kind, _, own = _native.parse_device(text)
    return Device(kind, own if index is None else index)


def current() -> str:
    """Returns the device to compute on, as a string for PyTorch's `.to()`.

    Call it inside a function that a worker serves.
    """
    return _native.current_device()


@dataclass(frozen=True)
class _Kind:
    name: str

    def __call__(self, index: int = 0) -> Device:
        return Device(self.name, index)


cpu = _Kind("cpu")
"""`cpu(index=0)` returns a CPU's `Device`."""
cuda = gpu = _Kind("cuda")
"""`cuda(index=0)` or `gpu(index=0)` returns a CUDA `Device`."""
opencl = cl = _Kind("opencl")
"""`opencl(index=0)` or `cl(index=0)` returns an OpenCL `Device`."""
metal = mtl = _Kind("metal")
"""`metal(index=0)` or `mtl(index=0)` returns a Metal `Device`."""
rocm = _Kind("rocm")
"""`rocm(index=0)` returns a ROCm `Device`."""
vpi = _Kind("vpi")
"""`vpi(index=0)` returns a VPI `Device`."""
vulkan = _Kind("vulkan")
"""`vulkan(index=0)` returns a Vulkan `Device`."""
ext_dev = _Kind("ext_dev")
"""`ext_dev(index=0)` returns a `Device` of DLPack's extension kind."""
hexagon = _Kind("hexagon")
"""`hexagon(index=0)` returns a Hexagon `Device`."""
webgpu = _Kind("webgpu")
"""`webgpu(index=0)` returns a WebGPU `Device`."""


class _Callable(ModuleType):
    """Lets `redpoll.device("cuda:0")` work as `torch.device` does."""

    __call__ = staticmethod(device)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        # cloudpickle pickles this module with any hook that uses `ctx.device`, and can't handle a
        # subclass of `ModuleType` by itself.
        return importlib.import_module, (__name__,)


sys.modules[__name__].__class__ = _Callable
