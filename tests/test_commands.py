"""`redpoll aggregate` and `redpoll inspect`."""

import resource
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import bits, command, every_dtype, f32


def save(**values):
    for name, x in values.items():
        redpoll.save({"w": f32(x)}, f"{name}.npz")


def mean(*arguments, **options):
    command("aggregate", *arguments, "-o", "out.safetensors", **options)
    return redpoll.load("out.safetensors")["w"].item()


def test_counts_weigh_the_files():
    save(a=1, b=6, **{"clínica 12:30": 3})
    assert mean("a.npz:120", "b.npz:80") == 3
    assert mean("a.npz", "clínica 12:30.npz") == 2
    assert mean("b.npz:1", "clínica 12:30.npz:2") == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.npz:1", "b.npz"], "b.npz has none"),
        (["a.npz:0"], "positive integer"),
        (["a.npz:2.5"], "positive integer"),
        (["a.npz", "gone.npz"], "cannot open gone.npz"),
        (
            ["a.npz", "wide.npz"],
            "wide.npz does not match a.npz\n  tensor w has shape [2], expected [1]",
        ),
        (["a.npz", "b.npz"], "b.npz is refused\n  tensor w holds a NaN"),
        (["a.npz", "--strategy", "mediam"], "median, trimmed-mean"),
        (["a.npz", "--strategy", "fedadam"], "--model"),
    ],
)
def test_a_failure_says_why_and_leaves_the_old_output(arguments, message):
    save(a=1, b=np.nan)
    np.savez("wide.npz", w=f32(1, 2))
    Path("out.npz").write_text("old")
    assert message in command("aggregate", *arguments, "-o", "out.npz", status=1)
    assert Path("out.npz").read_text() == "old"


@pytest.mark.parametrize(
    "strategy", ["fedavg", "median", "trimmed-mean", "krum:keep=2", "bulyan:faulty=1"]
)
def test_files_give_the_bits_that_arrays_give(strategy):
    for n in range(1, 8):
        redpoll.save(every_dtype(n), f"{n}.safetensors")
    files = [f"{n}.safetensors:{n}" for n in range(1, 8)]
    command("aggregate", *files, "-o", "out.npz", "--strategy", strategy)
    expected = redpoll.aggregate([(every_dtype(n), n) for n in range(1, 8)], strategy)
    assert bits(redpoll.load("out.npz")) == bits(expected.model)


def test_an_optimiser_keeps_its_state_in_a_file():
    save(a=1)
    redpoll.save({"w": f32(0)}, "out.safetensors")
    flags = ["a.npz", "--model", "out.safetensors", "--state", "state", "--strategy"]
    assert mean(*flags, "fedadam") == pytest.approx(0.07351087)
    assert "the saved state is of fedadam" in command(
        "aggregate", *flags, "fedyogi", "-o", "x.npz", status=1
    )
    assert mean(*flags, "fedadam") == pytest.approx(0.15832237)


@pytest.mark.parametrize(
    "text",
    [
        "path,samples\na.npz,120\nb é.npz,80",
        "\ufeffRound 3;;\r\n;;\r\nSite;Path;Samples\r\nA;a.npz;120\r\n;;\r\nB;b é.npz;80\r\n\r\n",
        'a.npz,120\n"b é.npz",80\n',
    ],
)
def test_a_list_of_clients_from_a_spreadsheet(text):
    Path("round").mkdir()
    save(**{"round/a": 1, "round/b é": 6})
    Path("round/clients.csv").write_bytes(text.encode())
    assert mean("--from", "round/clients.csv") == 3


def test_more_files_than_a_process_may_open():
    save(**{str(n): n for n in range(601)})
    files = [f"{n}.npz" for n in range(601)]
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    assert mean(*files, "--strategy", "median", **limit) == 300


def test_inspect_shows_a_file():
    redpoll.save(
        {"fc.weight": np.full((10, 512), np.nan, np.float32)}, "a.safetensors", metadata={"by": "x"}
    )
    printed = command("inspect", "a.safetensors")
    assert "1 tensor, 5,120 values, 20.00 KiB\n  by: x" in printed
    assert "fc.weight float32 [10, 512] 20.00 KiB 5120 NaN" in " ".join(printed.split())


def test_inspect_says_how_files_differ_and_which_lies_far():
    save(a=1, b=1.1, c=0.9, d=50, e=1.05, f=np.nan)
    np.savez("g.npz", **{"module.w": f32(1)})
    printed = command("inspect", *(f"{name}.npz" for name in "gabcdef"))
    assert printed.count("lies far from the rest") == printed.count("d.npz lies far") == 1
    assert "g.npz does not match a.npz" in printed
    assert "NaN in w" in printed
