"""PyTorch's tensors and files."""

import argparse
import collections
import os
import zipfile

import numpy as np
import pytest
import redpoll
import torch
from helpers import DTYPES, command, python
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
        lambda x: x.to_sparse(),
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
        (torch.ones(1, dtype=torch.complex64), "complex64"),
        (torch.ones(1).to(torch.float8_e5m2), "float8"),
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


@pytest.mark.parametrize("name", ["a.pt", "a.PTH", "pytorch_model.bin", "a.ckpt", "a.tar"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"state_dict": weights, "epoch": 3, "best": np.float64(0.9)},
        lambda weights: {"model": weights, "args": argparse.Namespace(lr=0.1), "ids": np.arange(3)},
        lambda weights: {
            "model": "resnet",
            "model_state_dict": weights,
            "optimizer": {"state": {}},
        },
    ],
)
def test_checkpoints_as_training_scripts_save_them(name, wrap):
    weights = network(1).to(torch.bfloat16).state_dict()
    torch.save(wrap(weights), name)
    assert_same(redpoll.load(name), weights)


def test_the_format_from_before_zip_files_needs_converting():
    torch.save(network(1).state_dict(), "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(redpoll.BadFile, match="If you trust the file, convert it"):
        redpoll.load("old.pt")


@pytest.mark.slow
def test_the_command_reads_and_writes_them():
    torch.save({"model": network(2).state_dict()}, "a.pt")
    redpoll.save(network(4).state_dict(), "b.safetensors")
    command("aggregate", "b.safetensors:1", "a.pt:3", "-o", "out.pth")
    expected = redpoll.aggregate([(network(4).state_dict(), 1), (network(2).state_dict(), 3)])
    assert_same(torch.load("out.pth", weights_only=True), expected.model)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class Net(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (network(0), "whole pickled module"),
        ({"model": Net(1, 1)}, "whole pickled module"),
        (Trap(), "never loaded"),
        ({"generator": {"w": torch.ones(1)}, "critic": {}}, "generator, critic"),
        ({"w": torch.ones(1), "epoch": 3}, "epoch is an int"),
    ],
)
def test_files_that_hold_no_plain_weights(content, cause):
    torch.save(content, "a.pt")
    with pytest.raises(redpoll.BadFile, match=f"a.pt: .*{cause}"):
        redpoll.load("a.pt")
    assert not os.path.exists("sprung")


def test_a_truncated_file():
    torch.save(network(0).state_dict(), "a.pt")
    os.truncate("a.pt", os.path.getsize("a.pt") - 40)
    with pytest.raises(redpoll.BadFile, match="truncated"):
        redpoll.load("a.pt")


def test_a_file_that_was_zipped_again_with_compression():
    weights = {"w": torch.arange(5000.0) % 7, "v": torch.ones(5000)}
    torch.save(weights, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(redpoll.load("b.pt"), weights)


def test_without_pytorch_the_error_says_how_to_convert():
    torch.save(network(0).state_dict(), "a.pt")
    code = "import sys, redpoll; sys.modules['torch'] = None; redpoll.load('a.pt')"
    assert "safetensors.torch.save_file" in python(code, status=1)
