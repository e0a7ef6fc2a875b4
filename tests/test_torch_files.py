"""PyTorch's files as training scripts save them, which are read without running their code."""

import argparse
import collections
import contextlib
import os
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import redpoll
import torch
from helpers import command, python
from hypothesis import given
from hypothesis import strategies as st
from test_torch import assert_same, network
from torch import nn


class Options(dict):
    pass


class Steps(list):
    pass


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class Net(nn.Linear):
    pass


class Marked(torch.Tensor):
    pass


OPTIMISER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
BESIDE = {
    "options": Options(lr=0.1, trap=Trap()),
    "counts": collections.defaultdict(list, a=[1]),
    "recent": collections.deque([1.0], 5),
    "steps": Steps([1]),
    "others": [{1, 2}, frozenset([3]), Path("a"), range(3), bytearray(b"a"), 1j, torch.float16],
    "args": argparse.Namespace(lr=0.1),
    "ids": np.arange(3),
    "best": np.float64(0.9),
    "optimizer": OPTIMISER,
    "rng_state": torch.get_rng_state(),
}


@pytest.mark.parametrize("name", ["a.pt", "a.PTH", "pytorch_model.bin", "a.ckpt", "a.tar"])
def test_a_plain_state_dict_under_any_name(name):
    torch.save(weights := network(1).to(torch.bfloat16).state_dict(), name)
    assert_same(redpoll.load(name), weights)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"state_dict": weights, "loss": torch.tensor(0.5), **BESIDE},
        lambda weights: {"model": {"depth": 3}, "model_state_dict": weights},
        lambda weights: {"model": "resnet", "params_ema": weights, **BESIDE},
        lambda weights: Options(model=Options(net=weights), epoch=3),
    ],
)
def test_the_weights_are_found_whatever_lies_beside_them(wrap, protocol, is_zip):
    weights = network(1).state_dict()
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(wrap(weights), "a.tar", **options)
    assert_same(found := redpoll.load("a.tar"), weights)
    assert found._metadata == weights._metadata and not os.path.exists("sprung")


def test_every_kind_of_tensor():
    base = torch.arange(12.0).reshape(3, 4)
    weights = {
        "parameter": nn.Parameter(base + 1),
        "view": base[1:, ::2].T,
        "expanded": base[0].expand(2, 4),
        "conjugate": torch.complex(base, base).conj(),
        "negated": torch.complex(base, base).conj().imag,
        "subclass": (base + 2).as_subclass(Marked),
        "unsigned": base.to(torch.uint16),
        "empty": torch.ones(0, 2),
        "flag": torch.tensor(True),
    }
    torch.save(weights, "a.pt")
    for name, found in redpoll.load("a.pt").items():
        assert (found.dtype, found.tolist()) == (weights[name].dtype, weights[name].tolist())


def test_the_user_names_an_entry_where_there_are_several():
    plain, ema = {"w": torch.ones(1)}, {"w": torch.full((1,), 3.0)}
    torch.save({"params": plain, "params_ema": ema, "nets": {"a.b": [plain, ema]}}, "a.pt")
    with pytest.raises(redpoll.BadFile, match=r"\(params, params_ema, nets\).*a.pt#params"):
        redpoll.load("a.pt")
    assert redpoll.load("a.pt#params_ema") == redpoll.load("a.pt", entry="nets.a.b.1") == ema
    assert list(redpoll.load("a.pt#")) == ["params", "params_ema", "nets"]
    with pytest.raises(redpoll.BadFile, match="no entry ema, but params, params_ema, nets"):
        redpoll.load("a.pt#ema")
    torch.save({"state_dict": plain, "params_ema": {"w": torch.full((1,), 7.0)}}, "b.pt")
    with pytest.warns(UserWarning, match="weights in state_dict, which are read, and in params_e"):
        assert redpoll.load("b.pt") == plain
    command("aggregate", "a.pt#params:2", "b.pt:1", "--entry=params_ema", "-o", "mean.npz")
    assert redpoll.load("mean.npz")["w"] == 3
    with pytest.raises(redpoll.BadFile, match="only PyTorch's files have entries"):
        redpoll.load("mean.npz#w")
    os.rename("mean.npz", "a.pt#params")
    assert redpoll.load("a.pt#params")["w"] == 3


def test_a_list_of_weights_is_found_and_a_network_that_is_left_out_is_named():
    weights = [torch.ones(2), torch.zeros(1)]
    best = {"loss": torch.tensor(0.5)}
    torch.save({"model": weights, "optimizer": OPTIMISER, "best": best}, "a.pt")
    assert [x.tolist() for x in redpoll.load("a.pt")] == [[1, 1], [0]]
    scale = nn.Parameter(torch.tensor(1.0))
    torch.save({"model": Net(1, 1), "net": {"w": weights[1]}, "head": scale}, "a.pt")
    with pytest.warns(UserWarning, match="weights in net, which are read, and in head"):
        assert redpoll.load("a.pt") == {"w": 0}


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (pickle.BYTEARRAY8 + (1 << 36).to_bytes(8, "little"), "truncated"),
        (b"}K\x01" + (pickle.DUP + pickle.TUPLE2) * 80 + b"K\x01s.", "a key of over"),
    ],
    ids=["a huge bytearray", "a key that doubles"],
)
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2])
def test_a_few_bytes_that_would_take_all_memory_or_time(pickled, cause, compression):
    with zipfile.ZipFile("a.pt", "w", compression) as archive:
        archive.writestr("a/data.pkl", pickled)
    with pytest.raises(redpoll.BadFile, match="compressed in a way" if compression else cause):
        redpoll.load("a.pt")


def holds_itself():
    content = {"w": torch.ones(1), "all": []}
    content["all"].append(content["all"])
    return content


Layer = collections.namedtuple("Layer", "weight bias")


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def sparse_within_sparse():
    parts = torch.zeros(1, 0, dtype=torch.long), torch.zeros(0), (0,)
    tensor = Call(torch._utils._rebuild_sparse_tensor, torch.sparse_coo, parts)
    for _ in range(40):
        parts = tensor, tensor, (0,), tensor
        tensor = Call(torch._utils._rebuild_sparse_tensor, torch.sparse_coo, parts)
    return {"w": tensor}


def one_list_in_many(make):
    shared = [0] * 3000
    return {"state_dict": {"w": torch.ones(1)}} | {n: make(shared) for n in range(3000)}


def one_dict_in_all_metadata():
    state = collections.OrderedDict(w=torch.ones(1))
    state._metadata = dict.fromkeys(range(2000), dict.fromkeys(range(2000)))
    return state


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (sparse_within_sparse, "damaged"),
        (lambda: one_list_in_many(lambda it: it), "items, counting each time"),
        (lambda: one_list_in_many(lambda it: Call(torch.Size, it)), "same values so often"),
        (one_dict_in_all_metadata, "items, counting each time"),
    ],
)
def test_a_small_file_that_stands_for_a_vast_one_is_refused(make, cause, monkeypatch):
    monkeypatch.setattr("redpoll._torch_files._MAX_ITEMS", 10_000)
    torch.save(make(), "a.pt")
    with pytest.raises(redpoll.BadFile, match=cause):
        redpoll.load("a.pt")


def test_a_tuple_of_the_weights_the_optimiser_and_the_epoch():
    net = network(0)
    optimiser = torch.optim.Adam(net.parameters())
    for parameter in net.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimiser.step()
    torch.save((net.state_dict(), optimiser.state_dict(), 3), "a.pt")
    assert_same(redpoll.load("a.pt"), net.state_dict())
    torch.save(optimiser.state_dict(), "b.pt")
    with pytest.raises(redpoll.BadFile, match="only an optimiser's state"):
        redpoll.load("b.pt")


def quantised():
    with warnings.catch_warnings(action="ignore"):
        return {"fc.w": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: network(0), "whole pickled module"),
        (lambda: {"model": Net(1, 1), "epoch": 3}, "whole pickled module"),
        (lambda: {"model": Net(1, 1), "stats": {"mean": torch.ones(2)}}, "whole pickled module"),
        (lambda: {"G": Net(1, 1), "stats": {"mean": torch.ones(2)}}, "several entries"),
        (lambda: {"model": {"w": np.ones(2)}, "stats": {"m": torch.ones(1)}}, "NumPy's arrays as"),
        (lambda: {"gru_rngate": {"w": torch.ones(2)}, "b": [torch.ones(2)]}, "several entries"),
        (lambda: {"w": torch.ones(1), "all": {(0,) * 300: 1}}, "a key of over 256 items"),
        (lambda: dict.fromkeys("abc", torch.ones(1).expand(1 << 27)), "c is a view"),
        (lambda: {"a": {"w": torch.ones(2)}, "b": Layer(torch.ones(2), None)}, "several entries"),
        (Trap, "never loaded"),
        (lambda: {"w": torch.ones(1), "_extra_state": Trap()}, "pickled.*get_extra_state"),
        (lambda: {"epoch": 3}, "epoch is an int, not an array"),
        (lambda: {"w": torch.ones(1, device="meta")}, "tensor w is a meta tensor"),
        (lambda: {"w": torch.ones(1).expand(1 << 40)}, "larger than its storage"),
        (quantised, "tensor fc.w is a quantised tensor"),
        (holds_itself, "nested over 32 deep"),
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.filterwarnings("ignore:a.pt has weights in")
def test_files_that_hold_no_plain_weights(make, cause, is_zip):
    torch.save(make(), "a.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(redpoll.BadFile, match=f"a.pt: .*{cause}"):
        redpoll.load("a.pt")
    assert not os.path.exists("sprung")


def test_a_program_and_a_bare_pickle_are_never_run():
    torch.save(Trap(), "a.pt")
    with zipfile.ZipFile("a.pt", "a") as archive:
        archive.writestr("a/constants.pkl", pickle.dumps(()))
    with pytest.raises(redpoll.BadFile, match="TorchScript"):
        redpoll.load("a.pt")
    Path("b.pt").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(redpoll.BadFile, match=r"not a file of torch\.save"):
        redpoll.load("b.pt")
    assert not os.path.exists("sprung")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_truncated_file(is_zip):
    torch.save(network(0).state_dict(), "a.pt", _use_new_zipfile_serialization=is_zip)
    os.truncate("a.pt", os.path.getsize("a.pt") - 4)
    with pytest.raises(redpoll.BadFile, match="truncated"):
        redpoll.load("a.pt")


@given(st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused(changes):
    torch.save(network(0).state_dict(), "a.pt", _use_new_zipfile_serialization=False)
    damaged = bytearray(Path("a.pt").read_bytes())
    for at, byte in changes:
        damaged[at % len(damaged)] = byte
    Path("a.pt").write_bytes(damaged)
    with contextlib.suppress(redpoll.BadFile):
        assert redpoll.load("a.pt") is not None


def test_a_file_that_was_zipped_again_with_compression():
    weights = {"w": torch.arange(5000.0) % 7, "v": torch.ones(5000)}
    torch.save(weights, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(redpoll.load("b.pt"), weights)


def test_nothing_of_pytorchs_own_reader_is_needed(monkeypatch):
    # It differs from release to release, and could run a file's code before PyTorch 2.6.
    torch.save(weights := network(0).state_dict(), "a.pt")
    monkeypatch.delattr(torch, "load")
    monkeypatch.delattr(torch, "serialization")
    assert_same(redpoll.load("a.pt"), weights)


@pytest.mark.slow
def test_the_command_reads_and_writes_them():
    torch.save({"model": network(2).state_dict()}, "a.pt")
    redpoll.save(network(4).state_dict(), "b.safetensors")
    command("aggregate", "b.safetensors:1", "a.pt:3", "-o", "out.pth")
    expected = redpoll.aggregate([(network(4).state_dict(), 1), (network(2).state_dict(), 3)])
    assert_same(torch.load("out.pth", weights_only=True), expected.model)


def test_without_pytorch_the_error_says_how_to_convert():
    torch.save(network(0).state_dict(), "a.pt")
    code = "import sys, redpoll; sys.modules['torch'] = None; redpoll.load('a.pt')"
    assert "safetensors.torch.save_file" in python(code, status=1)
