import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import ROOT, command, history, run, started

pytestmark = pytest.mark.slow


def accuracies(printed):
    return {name.strip(): float(x) for name, x in re.findall(r"^(.*?) +([\d.]+)%", printed, re.M)}


def test_the_demo():
    one, four = (
        run([sys.executable, ROOT / "examples/digits/demo.py", "--workers", n]) for n in "14"
    )
    assert re.search(r"sha256 \w{64}", one)[0] in four
    found = accuracies(one)
    assert found["best client alone"] + 10 < found["federated"] > found["pooled data"] - 3


def test_poisoning():
    script = ROOT / "examples/fashion/compare.py"
    found = accuracies(run([sys.executable, script, "--rounds=3"], timeout=280))
    assert found.pop("fedavg") < 30
    assert len(found) == 5 and min(found.values()) > 55
    assert Path("runs/poisoning.png").read_bytes().startswith(b"\x89PNG")


def test_the_kernel():
    printed = run([sys.executable, ROOT / "examples/kernel/timings.py"])
    rows = re.findall(r"^\S+ +(\w+) +([\d.]+) µs +([\d.]+) µs$", printed, re.M)
    assert [way for way, *_ in rows] == ["direct", "direct", "proxy"]
    assert all(float(time) > 0 for _, *times in rows for time in times)


def metrics(app, *flags, out="out"):
    command("run", ROOT / "examples" / app, "--out", out, *flags, timeout=280)
    return [line["metrics"] for line in history(out)]


def test_fedbn():
    flags = ["--clients=4", "--rounds=2", "--config=images=8000"]
    local = metrics("fashion/fedbn.py", *flags)
    averaged = metrics("fashion/fedbn.py", *flags, "--config=local=false", out="averaged")
    assert local[-1]["evaluate.accuracy"] > max(0.7, averaged[-1]["evaluate.accuracy"] + 0.05)
    assert not any("running" in name for name in redpoll.load("out/model.safetensors"))


def test_lora():
    first, second = metrics("lora/app.py", "--clients=2", "--rounds=2", "--config=steps=3")
    assert second["test.perplexity"] < first["test.perplexity"] < 200
    assert Path("out/model.safetensors").stat().st_size < 1e6


@pytest.fixture
def tables():
    run([sys.executable, ROOT / "examples/tables/make_tables.py"])
    return sorted(Path().glob("*.csv"))


def test_scikit_learn(tables):
    *_, last = metrics("tables/app.py", "--clients=north,south,east", "--rounds=10")
    assert last["evaluate.accuracy"] > 0.93


def test_statistics(tables):
    from sklearn.datasets import load_breast_cancer

    column, folder = load_breast_cancer().data[:, 0], ROOT / "examples/statistics"
    expected = f"569 rows: mean {np.mean(column):.4f}, deviation {np.std(column):.4f}\n"
    assert expected.strip() in (ROOT / "docs/examples.md").read_text()
    assert run([sys.executable, folder / "with_graph.py"]) == expected
    with ExitStack() as stack:
        commands = ([sys.executable, folder / "with_mapper.py", table] for table in tables)
        sites = [stack.enter_context(started(words, stdout=subprocess.PIPE)) for words in commands]
        assert [site.communicate(timeout=60)[0].decode() for site in sites] == [expected] * 3


def test_accuracy_against_epsilon():
    script = ROOT / "examples/fashion/epsilon.py"
    printed = run([sys.executable, script, "--epsilons", "0.02", "8", "--share=0.1"], timeout=280)
    rows = re.findall(r"^(\w+),.*epsilon +([\d.]+) +([\d.]+)%", printed, re.M)
    for unit in ("records", "clients"):
        strict, loose = ([float(x) for x in row] for name, *row in rows if name == unit)
        assert strict[0] <= 0.02 and 7.8 < loose[0] <= 8 and strict[1] + 5 < loose[1] > 55
    assert Path("runs/epsilon.png").read_bytes().startswith(b"\x89PNG")


def test_slow_lines():
    script = ROOT / "examples/fashion/slow_lines.py"
    printed = run([sys.executable, script, "--rounds=5", "--seconds=60"], timeout=280)
    found, sent = accuracies(printed), list(map(float, re.findall(r"([\d.]+) MB", printed)))
    assert found["int8"] == pytest.approx(found["plain"], abs=0.5) == found["int4"]
    # The last layer travels exactly, so the schemes save less than on a large model.
    assert [sent[0] / x for x in sent[1:]] == pytest.approx([3.8, 6.6, 46], rel=0.1)
    assert found["asynchronous"] > found["synchronous"] + 5
    assert Path("runs/slow-lines.png").read_bytes().startswith(b"\x89PNG")


def test_diloco():
    flags = ["--clients=2", "--rounds=3", "--config=steps=15", "--compress=int4"]
    first, _, last = metrics("diloco/app.py", *flags, "--strategy=diloco")
    assert last["test.bits_per_byte"] < first["test.bits_per_byte"] - 0.1 < 5.5
