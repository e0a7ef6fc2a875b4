"""A real Dask cluster on loopback, whose scheduler and workers are processes of their own."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import distributed
from helpers import started, wait_until

DASK = [sys.executable, "-m", "dask"]
QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster(contextlib.ExitStack):
    """Its workers have a folder of their own, and can't import the tests."""

    def __init__(self, workers):
        super().__init__()
        self.count = workers

    def __enter__(self):
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self.file = self.folder / "scheduler.json"
            self.scheduler = self._start("scheduler", "--port", "0")
            self.workers = [self.add_worker() for _ in range(self.count)]
            wait_until(self.file.exists)
            client = distributed.Client(scheduler_file=self.file, set_as_default=False, timeout=5)
            self.client = self.enter_context(client)
            self.client.wait_for_workers(self.count, timeout=60)
            on_error.pop_all()
        return self

    def _start(self, *arguments):
        arguments = [*DASK, *arguments, *QUIET, "--scheduler-file", self.file]
        log = self.enter_context((self.folder / "log").open("a"))
        return self.enter_context(
            started(arguments, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)
        )

    def add_worker(self):
        return self._start("worker", "--no-nanny", "--nthreads", "3", "--local-directory", ".")
