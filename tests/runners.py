"""Each runner with the processes that it needs, which serve one run after another."""

from pathlib import Path

import psutil
import redpoll
from fleets import Fleet
from helpers import wait_until
from redpoll._loading import app as load_app


class Deployment(Fleet):
    """An app under one `kind` of runner: "inline", "local", "dask", "store" or "fleet".

    Clients are called "0", "1", ... under every runner. A real worker starts when a run first
    needs it. Its working folder is not the test's, so hooks need absolute paths.
    """

    def __init__(self, kind, folder, app, worker_flags=()):
        super().__init__(folder, app)
        self.kind, self.worker_flags, self.workers = kind, worker_flags, []
        self.is_simulated = kind not in ("store", "fleet")

    def __enter__(self):
        self.app = load_app(str(self.folder / "app.py"))
        if self.kind == "dask":
            from dask_cluster import DaskCluster

            self.dask = self.enter_context(DaskCluster(2))
            self.runner = redpoll.DaskRunner(self.dask.client)
        elif self.kind == "store":
            self.runner = redpoll.StoreRunner(self.folder / "store")
        elif self.kind == "fleet":
            self.runner = redpoll.FleetRunner.listen("127.0.0.1:0")
        else:
            self.runner = redpoll.LocalRunner(0 if self.kind == "inline" else 2)
        # A listening runner's manager serves for as long as the runner exists.
        self.callback(delattr, self, "runner")
        return self

    def new_run(self, clients, out="out", **settings):
        """A `Run` whose workers have all joined."""
        names = [str(index) for index in range(clients)]
        run = redpoll.Run(self.app, names, out=out, runner=self.runner, **settings)
        if self.kind == "fleet" and not self.workers:
            self.join, self.admin = (Path(out, f"{x}.url").absolute() for x in ("join", "admin"))
        if not self.is_simulated:
            self._add_workers(names[len(self.workers) :])
        return run

    def _add_workers(self, names):
        joins = "--store=store" if self.kind == "store" else f"--join={self.join}"
        flags = [joins, "--threads=1", *self.worker_flags]
        self.workers += [self.start("worker", "app.py", f"--name={x}", *flags) for x in names]
        for worker in self.workers:
            worker.says("has joined")

    def check_workers(self):
        """Between runs, every worker is still there, and Dask's have no children."""
        assert all(worker.popen.poll() is None for worker in self.workers)
        if self.kind == "dask":
            assert len(self.dask.client.nthreads()) == 2
            wait_until(lambda: not any(psutil.Process(x.pid).children() for x in self.dask.workers))

    def runner_flag(self):
        """What gives `redpoll run` the same workers, once `new_run` has started them."""
        if self.kind == "dask":
            return f"--dask={self.dask.file}"
        if self.is_simulated:
            return f"--workers={self.runner.workers}"
        return "--store=store" if self.kind == "store" else f"--manager={self.admin}"
