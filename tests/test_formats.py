"""What an earlier release stored opens whole, and goes on to the bits that this one gives."""

import shutil
import zlib
from pathlib import Path

import pytest
import redpoll
from helpers import ROOT, bits, history
from samples import make


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/samples").glob("v*")))
def sample(request):
    return Path(shutil.copytree(ROOT / "tests/samples" / request.param, "sample"))


def test_a_run(sample):
    assert make.play(sample / "run", 0).round == 3
    assert bits(make.play(sample / "run", 6).model) == bits(make.play("new", 6).model)
    for old, new in zip(history(sample / "run"), history("new"), strict=True):
        assert all(new[key] == old[key] for key in old.keys() - {"format", "time", "seconds"})
    assert bits(redpoll.load(sample / "run/best.safetensors")) == bits(
        redpoll.load("new/best.safetensors")
    )


def test_a_snapshot(sample):
    old = redpoll.Aggregator.restore((sample / "snapshot").read_bytes()).aggregate()
    assert (old.samples, old.metrics) == (2, {"loss": 0.5})
    assert bits(old.model) == bits(make.aggregator().aggregate().model)


def test_a_strategys_state(sample):
    assert make.step(sample / "strategy-state", sample)["w"] == pytest.approx(1.9)


def test_a_later_version_asks_for_an_upgrade():
    body = make.aggregator().snapshot()[:-4].replace(b"version\x03\x01", b"version\x03\x63")
    with pytest.raises(redpoll.BadValue, match=r"version 99.*upgrade"):
        redpoll.Aggregator.restore(body + zlib.crc32(body).to_bytes(4, "little"))
