import re
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run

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
