"""Converts PyTorch's tensors for Rust and back. It is imported only when a value holds one."""

import warnings
from typing import Any

import torch

# The most bytes that a sparse tensor, or all those of one file, may take once they are dense.
MAX_DENSE = 16 << 30
_SPARSE = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")


def memory_key(tensor: Any) -> str | None:
    """Identifies the elements of a plain tensor on a GPU. Tied tensors have the same key."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.device.type not in ("cuda", "mps", "xpu") or tensor.is_nested:
        return None
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return f"{tensor.device} {tensor.data_ptr()} {view}"


def plain(tensor: Any) -> tuple[Any, str | None, str | None]:
    """`tensor` as a contiguous one on the CPU, its original device, and any sparse layout."""
    if tensor.is_meta:
        raise TypeError("a meta tensor, which has no data")
    if torch.nn.parameter.is_lazy(tensor):
        raise TypeError("a lazy parameter that has not been initialised")
    if tensor.is_quantized or tensor.is_nested:
        quantised = "a quantised tensor, whose mean would be meaningless"
        raise TypeError(quantised if tensor.is_quantized else "a nested tensor")
    device = None if tensor.is_cpu else str(tensor.device)
    tensor = tensor.detach()
    layout = _sparse_layout(tensor)
    if tensor.layout != torch.strided:
        if tensor.numel() * tensor.element_size() > MAX_DENSE:
            raise TypeError(f"a sparse tensor that takes over {MAX_DENSE >> 30} GiB when dense")
        tensor = tensor.cpu().to_dense()
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    # A subclass with its own dispatch, such as DTensor, keeps its elements elsewhere.
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor, device, layout


def _sparse_layout(tensor: Any) -> str | None:
    """The layout's name, the count of dense dimensions and any size of blocks."""
    name = str(tensor.layout).removeprefix("torch.")
    if name not in _SPARSE:
        return None
    numbers = [tensor.dense_dim()]
    if name in ("sparse_bsr", "sparse_bsc"):
        shape = tensor.values().shape
        numbers += shape[: len(shape) - tensor.dense_dim()][-2:]
    return " ".join([name, *map(str, numbers)])


def sparse(dense: Any, layout: str) -> Any:
    """`dense` in the `layout` that `plain` gave."""
    name, dense_dim, *blocks = layout.split()
    if name not in _SPARSE:
        raise ValueError(f"{name!r} is no sparse layout")
    blocksize = tuple(map(int, blocks)) or None
    with warnings.catch_warnings():
        # PyTorch warns that compressed layouts are in beta. The user has seen that before.
        warnings.simplefilter("ignore", UserWarning)
        layout = getattr(torch, name)
        return dense.to_sparse(layout=layout, blocksize=blocksize, dense_dim=int(dense_dim))


def adopt(array: Any, dtype: str | None, device: str | None) -> Any:
    """A tensor over the memory of `array`, whose bits are those of `dtype` if that is given."""
    tensor = torch.from_numpy(array)
    if dtype is not None:
        tensor = tensor.view(getattr(torch, dtype))
    return tensor if device is None else tensor.to(device)
