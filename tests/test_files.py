"""Checkpoint files, against the libraries that define them."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import redpoll
import safetensors
import safetensors.numpy
from helpers import bits, command, every_dtype, f32, python
from huggingface_hub import hf_hub_download


def without_bf16():
    return {name: x for name, x in every_dtype().items() if "bfloat" not in name}


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "Clínica 1: a.NPZ", "A.SafeTensors"])
def test_a_model_comes_back_as_it_was_saved(name):
    redpoll.save(every_dtype(), name)
    assert bits(redpoll.load(Path(name))) == bits(every_dtype())
    assert os.listdir() == [name]


def test_safetensors_agrees_both_ways():
    safetensors.numpy.save_file(every_dtype(), "theirs.safetensors", {"licence": "MIT"})
    assert sorted(bits(redpoll.load("theirs.safetensors"))) == sorted(bits(every_dtype()))
    command("aggregate", "theirs.safetensors", "theirs.safetensors", "-o", "ours.safetensors")
    assert sorted(bits(safetensors.numpy.load_file("ours.safetensors"))) == sorted(
        bits(every_dtype())
    )
    assert safetensors.safe_open("ours.safetensors", "numpy").metadata() == {"licence": "MIT"}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrange",
    [np.array, lambda x: np.array(x, order="F"), lambda x: x.astype(x.dtype.newbyteorder(">"))],
)
def test_numpy_agrees_both_ways(save, arrange):
    model = {**without_bf16(), "deep/é": np.arange(24.0).reshape(2, 3, 4)}
    save("theirs.npz", **{name: arrange(x) for name, x in model.items()})
    assert bits(redpoll.load("theirs.npz")) == bits(model)
    redpoll.save(model, "ours.npz")
    assert bits(dict(np.load("ours.npz"))) == bits(model)
    for x in model.values():
        np.save("theirs.npy", arrange(x))
        redpoll.save(redpoll.load("theirs.npy"), "ours.npy")
        assert bits([np.load("ours.npy")]) == bits([x])


def shard(folder, model, names=None):
    Path(folder).mkdir()
    places = {k: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, k in enumerate(model)}
    for file in set(places.values()):
        tensors = {k: x for k, x in model.items() if places[k] == file}
        safetensors.numpy.save_file(tensors, f"{folder}/{file}", {"format": "pt"})
    index = {"metadata": {"total_size": 0}, "weight_map": {**places, **(names or {})}}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_sharded_checkpoint_is_one_model():
    shard("a", every_dtype())
    shard("b", every_dtype())
    command("aggregate", "a", "b/model.safetensors.index.json", "-o", "out.safetensors")
    assert bits(redpoll.load("out.safetensors")) == bits(every_dtype())
    assert safetensors.safe_open("out.safetensors", "numpy").metadata() == {"format": "pt"}


def test_a_sharded_checkpoint_with_a_part_missing():
    shard("a", every_dtype(), {"x": "../b.safetensors"})
    with pytest.raises(redpoll.BadFile, match="no file in this folder"):
        redpoll.load("a")
    os.remove("a/model-00002-of-00002.safetensors")
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        redpoll.load("a")
    os.remove("a/model.safetensors.index.json")
    with pytest.raises(redpoll.BadFile, match="not their index"):
        redpoll.load("a")


@pytest.mark.slow
@pytest.mark.parametrize(
    "repository", ["timm/resnet18.a1_in1k", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_a_published_checkpoint(repository):
    path = Path(hf_hub_download(repository, "model.safetensors"))
    command("aggregate", f"{path}:3", f"{path.parent}:8", "-o", "out.safetensors")
    with (
        safetensors.safe_open(path, "numpy") as a,
        safetensors.safe_open("out.safetensors", "numpy") as b,
    ):
        assert (a.keys(), a.metadata()) == (b.keys(), b.metadata())
        assert all(bits([a.get_tensor(k)]) == bits([b.get_tensor(k)]) for k in a.offset_keys())


def header(entries):
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text


HUGE = b"{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000000,)}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (struct.pack("<Q", 2**62) + b"{}", "claims"),
        (
            header({"w": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}),
            "truncated",
        ),
        (header({"w": {"dtype": "F8_E8M0", "shape": [0], "data_offsets": [0, 0]}}), "F8_E8M0"),
        (b"\x93NUMPY\x01\x00" + struct.pack("<H", len(HUGE)) + HUGE, "truncated"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(content, cause):
    Path("a.safetensors").write_bytes(content)
    with pytest.raises(redpoll.BadFile, match=f"a.safetensors: .*{cause}") as caught:
        redpoll.aggregate([("a.safetensors", 1)])
    assert caught.value.path == Path("a.safetensors")


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.npy"])
def test_a_truncated_file(name):
    redpoll.save(np.ones(100), name)
    os.truncate(name, os.path.getsize(name) - 50)
    with pytest.raises(redpoll.BadFile, match="truncated"):
        redpoll.load(name)


def test_an_object_array_is_never_unpickled():
    np.save("a.npy", np.array([f32(1), f32(1, 2)], object))
    np.savez("a.npz", weights={"w": f32(1)})
    for name in ("a.npy", "a.npz"):
        with pytest.raises(redpoll.BadFile, match="object array"):
            redpoll.load(name)


def test_a_pipe_is_refused_without_waiting():
    os.mkfifo("a.npy")
    with pytest.raises(redpoll.BadFile, match="not a regular file"):
        redpoll.load("a.npy")


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.npy", "a.pt"])
@pytest.mark.slow
def test_a_full_disk_leaves_the_old_file(name):
    Path(name).write_text("old")
    code = f"""
        import numpy as np, redpoll, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        redpoll.save(np.ones(100_000), "{name}")
    """
    assert f"OSError: [Errno 27] cannot write {name}" in python(code, status=1)
    assert Path(name).read_text() == "old"
    assert sorted(os.listdir()) == [name, "script.py"]


@pytest.mark.slow
def test_a_model_over_2_gib():
    x = np.zeros(2**29 + 3, np.float32)
    x[-1] = 4
    redpoll.save({"w": x}, "large.npz")
    x[-1] = 2
    try:
        out = redpoll.aggregate([("large.npz", 1), ({"w": x}, 1)]).model["w"]
    finally:
        os.remove("large.npz")
    assert (out.shape, out[-1], out[:-1].any()) == (x.shape, 3, False)
