"""Finds or fetches Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; Zalando Research, MIT licence).

It is taken from $FASHION_MNIST, from Debian's package dataset-fashion-mnist, or from its authors.
"""

import gzip
import os
import shutil
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

INSTALLED = Path("/usr/share/datasets/fashion-mnist")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "redpoll/fashion-mnist"
UPSTREAM = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def folder() -> Path:
    if "FASHION_MNIST" in os.environ:
        return Path(os.environ["FASHION_MNIST"])
    if INSTALLED.is_dir():
        return INSTALLED
    if not CACHE.is_dir():
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
            fetch = _from_apt if shutil.which("apt-get") else _from_upstream
            fetch(Path(scratch)).rename(CACHE)
    return CACHE


def _from_apt(scratch: Path) -> Path:
    """Unpacks the package with lists of its own, which needs no root and changes nothing."""
    (scratch / "partial").mkdir()
    apt = ["apt-get", "-qq", f"-oDir::State::lists={scratch}", f"-oDir::Cache={scratch}"]
    apt.append("-oAPT::Sandbox::User=root")
    subprocess.run([*apt, "update"], check=False)
    subprocess.run([*apt, "download", "dataset-fashion-mnist"], cwd=scratch, check=True)
    subprocess.run(["dpkg-deb", "-x", next(scratch.glob("*.deb")), scratch], check=True)
    return scratch / INSTALLED.relative_to("/")


def _from_upstream(scratch: Path) -> Path:
    (scratch / "data").mkdir()
    for name in FILES:
        urllib.request.urlretrieve(f"{UPSTREAM}/{name}", scratch / "data" / name)
    return scratch / "data"


def load(part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images of "train" or "t10k", a row each, and their labels."""
    images, labels = (
        gzip.decompress((folder() / f).read_bytes()) for f in FILES if f.startswith(part)
    )
    pixels = np.frombuffer(images, np.uint8, offset=16)
    return pixels.reshape(-1, 28 * 28), np.frombuffer(labels, np.uint8, offset=8)


if __name__ == "__main__":
    print(f"Fashion-MNIST is in {folder()}")
