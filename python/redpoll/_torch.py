"""PyTorch's tensors. This module is imported only when one is met."""

from typing import Any

import torch


def plain(tensor: Any) -> tuple[Any, str | None]:
    """`tensor` in this process's memory and in order, and its device unless that is the CPU."""
    if tensor.is_meta:
        raise TypeError("a meta tensor, which has no data")
    if torch.nn.parameter.is_lazy(tensor):
        raise TypeError("a lazy parameter that has not been initialised")
    if tensor.is_quantized or tensor.is_nested:
        raise TypeError("a quantised tensor" if tensor.is_quantized else "a nested tensor")
    device = None if tensor.is_cpu else str(tensor.device)
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.cpu().resolve_neg().contiguous()
    # A subclass with its own dispatch, such as DTensor, keeps its elements elsewhere.
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor, device


def adopt(array: Any, is_bf16: bool, device: str | None) -> Any:
    """A tensor over the memory of `array`, in which bf16 comes as int16."""
    tensor = torch.from_numpy(array)
    if is_bf16:
        tensor = tensor.view(torch.bfloat16)
    return tensor if device is None else tensor.to(device)
