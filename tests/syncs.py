"""Stops or kills a real process at its syncs, and copies what it writes to files."""

import os
from pathlib import Path

import psutil
from helpers import ROOT, run, wait_until


def preloaded(**settings):
    """An environment with any of `KILL_AT_SYNC=N`, `STOP_AT_LINE=FILE` and `COPY_WRITES=FILE`."""
    library = Path("syncs.so").absolute()
    if not library.exists():
        run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/syncs.c"])
    return os.environ | {"LD_PRELOAD": str(library)} | {k: str(v) for k, v in settings.items()}


def trapped_worker(name):
    """The flag and the options with which `set_trap` can stop the worker `name`."""
    trap = Path(f"{name}.trap").absolute()
    return f"--audit={name}.jsonl", {"env": preloaded(STOP_AT_LINE=trap)}


def set_trap(name, message):
    """The worker will stop just before it sends its next answer to `message`."""
    Path("trap").write_text(f'"message":"{message}"')
    Path("trap").rename(f"{name}.trap")


def wait_until_stopped(worker):
    wait_until(lambda: psutil.Process(worker.popen.pid).status() == psutil.STATUS_STOPPED, 120)
    return worker
