"""Limits of open files and of memory, and mounts that can do less than a local disk."""

import contextlib
import os
import re
import socket
import stat
from pathlib import Path

import numpy as np
import pytest
import redpoll
from browser import address, get
from clients import APP, is_as_simulated
from fleets import Fleet, port_of
from helpers import REDPOLL, command, python, run, wait_until, write
from servers import free_port

WITH_256_FILES = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *REDPOLL]


@contextlib.contextmanager
def crowded(process, port, cause):
    """Holds connections to `port` until `process` has said why it takes no more."""
    with contextlib.ExitStack() as sockets:
        for _ in range(300):
            sockets.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
        process.says(rf"cannot take more connections at 127.0.0.1:{port}: .*{cause}")
        yield
    assert process.log.count(f"connections at 127.0.0.1:{port}") == 1


OUT_OF_FILES = "limit of 256 open files.*ulimit -n"


def test_a_manager_says_that_it_is_out_of_files_and_recovers():
    tracker = free_port()
    with Fleet() as fleet:
        flags = [f"--tvm-port={tracker}", "--dashboard=127.0.0.1:0"]
        manager = fleet.start_manager(*flags, program=WITH_256_FILES).manager
        page = address(manager)
        for port in (fleet.port, tracker, int(re.search(r":(\d+)/", page)[1])):
            with crowded(manager, port, "(open files|256 already)"):
                pass
            assert fleet.names() == []
        assert re.search(f"{fleet.port}: .*{OUT_OF_FILES}", manager.log)
        assert get(page)[0] == 200


def test_a_listening_worker_says_so_too():
    with Fleet() as fleet:
        flags = ["--listen=127.0.0.1:0", "--name=pi", "--dir=pi"]
        worker = fleet.start("worker", "app.py", *flags, program=WITH_256_FILES)
        worker.says("is listening")
        with crowded(worker, port_of("pi/admin.url"), OUT_OF_FILES):
            pass
        assert redpoll.connect_worker("pi/admin.url").name == "pi"


def test_a_proxy_says_so_too(fleet):
    port = free_port()
    flags = [f"--listen=127.0.0.1:{port}", f"--to=127.0.0.1:{fleet.port}"]
    proxy = fleet.start("proxy", *flags, program=WITH_256_FILES)
    proxy.says(str(port))
    with contextlib.ExitStack() as sockets:
        for _ in range(300):
            sockets.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
        # Either end of a connection may be the one that lacks a file.
        proxy.says("open files")


def test_a_dashboard_says_that_it_has_its_most_connections():
    with Fleet() as fleet:
        dashboard = fleet.start("dashboard", ".", "--listen=127.0.0.1:0")
        page = address(dashboard)
        with crowded(dashboard, int(re.search(r":(\d+)/", page)[1]), "256 already"):
            pass

        def answers():
            with contextlib.suppress(OSError):
                return get(page)[0] == 200

        wait_until(answers)


@pytest.mark.slow
def test_a_peer_that_is_not_let_in_is_sent_to_the_log(fleet):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        via = f"--via=127.0.0.1:{deaf.getsockname()[1]}"
        assert "out of open files: see its log" in command("status", fleet.admin, via, status=1)


@pytest.mark.slow
def test_a_value_past_a_limit_is_refused_before_it_is_copied():
    said = python("""
        import collections, collections.abc, resource
        import redpoll

        class Endless(collections.abc.Mapping):
            __len__, __iter__ = lambda self: 2**40, lambda self: iter(range(2**40))
            __getitem__ = lambda self, key: key

        mapper, row = redpoll.Mapper("m"), dict.fromkeys(range(4096))
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, [pages * resource.getpagesize() + 2**29] * 2)
        for make in [
            lambda: [0] * (2**24 + 1),
            lambda: {"deep": [(0,) * 2**24]},
            lambda: [[0] * 4096] * 4096,
            lambda: [row, collections.OrderedDict(row)] * 2048,
            Endless,
            lambda: "x" * (2**28 + 1),
            lambda: ["é" * 2**20] * 200,
            lambda: [{"k" * 2**20: 0}] * 4096,
            lambda: [1 << 2**23] * 4096,
            lambda: [0] * (2**24 - 1),
            lambda: [bytes(2**20)] * 4096,
        ]:
            try:
                mapper.map(make())
            except (redpoll.BadValue, MemoryError) as error:
                print(f"{type(error).__name__}: {error}")
        mapper.map([1, "é"], "a")
        assert mapper.all_gather() == {"a": [1, "é"]}
    """)
    causes = ["BadValue: .* 16777216 items"] * 5 + ["BadValue: .* 256 MiB"] * 4
    causes += ["MemoryError: .* copy of the value"] * 2
    for line, cause in zip(said.splitlines(), causes, strict=True):
        assert re.match(cause, line), said


def refusing(**functions):
    """An environment in which each of the C library's `functions` fails with its errno."""
    bodies = [f"int {name}() {{ errno = {code}; return -1; }}" for name, code in functions.items()]
    write("mount.c", "\n".join(["#include <errno.h>", *bodies]))
    run(["cc", "-shared", "-fPIC", "-o", "mount.so", "mount.c"])
    return os.environ | {"LD_PRELOAD": str(Path("mount.so").absolute())}


@pytest.mark.parametrize(
    "functions",
    [
        dict.fromkeys(["chmod", "fchmod", "fchmodat", "link", "linkat"], "EPERM"),
        dict.fromkeys(["chmod", "fchmod", "fchmodat", "fsync"], "ENOTSUP"),
    ],
)
@pytest.mark.slow
def test_a_run_on_a_mount_without_modes_links_or_full_syncs(functions):
    write("app.py", APP)
    flags, env = ["--clients=2", "--strategy=fedadam"], refusing(**functions)
    for rounds in (3, 5):
        command("run", "app.py", "--out=out", *flags, f"--rounds={rounds}", env=env)
    assert is_as_simulated(*flags, "--rounds=5")


def test_a_replaced_file_is_never_more_open_than_it_was():
    np.savez("a.npz", w=np.ones(3))
    words = ["aggregate", "a.npz", "-o", "out.npz"]
    command(*words)
    for mode, env in [(0o600, refusing(fchmod="EPERM")), (0o666, None)]:
        os.chmod("out.npz", mode)
        command(*words, env=env, umask=0o022)
        assert stat.S_IMODE(os.stat("out.npz").st_mode) == mode


def test_a_sync_that_fails_for_another_reason_is_an_error():
    np.savez("a.npz", w=np.ones(3))
    said = command("aggregate", "a.npz", "-o", "out.npz", status=1, env=refusing(fsync="EIO"))
    assert "Input/output error" in said and not Path("out.npz").exists()
