"""PyTorch's tensors."""

import collections

import numpy as np
import pytest
import redpoll
import torch
from helpers import DTYPES, python
from torch import nn


def network(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    net[2].weight = net[0].weight
    for _ in range(seed):
        net(torch.randn(8, 4))
    return net


def assert_same(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_a_state_dict_with_tied_weights_and_counters():
    a, b = network(2).state_dict(), network(4).state_dict()
    out = redpoll.aggregate([(a, 1), (b, 1)]).model
    assert type(out) is collections.OrderedDict
    assert_same(out, {k: ((a[k].double() + b[k].double()) / 2).to(a[k].dtype) for k in a})
    network(0).load_state_dict(out)


@pytest.mark.parametrize("dtype", [getattr(torch, dtype.name) for dtype in DTYPES], ids=str)
def test_every_dtype(dtype):
    model = {str(shape): torch.ones(shape, dtype=dtype) for shape in [(), (0, 2), (3,), (200, 200)]}
    assert_same(redpoll.aggregate([(model, 1), (model, 2)]).model, model)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "arrange",
    [
        nn.Parameter,
        lambda x: x.requires_grad_() * 1,
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x + 9, x])[2:],
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: x.as_subclass(Marked),
    ],
)
def test_any_kind_of_tensor_is_read(arrange):
    x = torch.arange(6.0).reshape(2, 3)
    out = redpoll.aggregate([(arrange(x.clone()), 1), (x.numpy() + 2, 1)]).model
    assert type(out) is torch.Tensor and not out.requires_grad
    assert torch.equal(out, x + 1)


def test_a_tensor_on_another_device_goes_back_to_it():
    # PyTorch's lazy device is the one beside the CPU that every machine has.
    printed = python("""
        import redpoll, torch, torch._lazy.ts_backend
        torch._lazy.ts_backend.init()
        out = redpoll.aggregate([(torch.full((2,), x).to("lazy"), 1) for x in (1.0, 3.0)]).model
        print(out.device.type, out.cpu().tolist())
    """)
    assert printed.endswith("lazy [2.0, 2.0]\n")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (torch.ones(1, device="meta"), "meta tensor"),
        (torch.ones(1, dtype=torch.complex128), "complex128"),
        (nn.Linear(1, 1), r"give its state_dict\(\)"),
        (dict(nn.LazyLinear(1).named_parameters()), "lazy"),
    ],
)
def test_what_is_no_model_is_refused(model, cause):
    with pytest.raises(redpoll.BadUpdate, match=cause):
        redpoll.aggregate([(model, 1)])


def test_flushing_denormals_does_not_change_the_bits():
    tiny = np.full(100, 1e-40, np.float32)
    torch.set_flush_denormal(True)
    try:
        out = redpoll.aggregate([(tiny, 1), (tiny, 2)]).model
    finally:
        torch.set_flush_denormal(False)
    assert out.tobytes() == tiny.tobytes()
