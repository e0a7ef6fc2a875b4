"""What a leased worker does, through a manager and without one."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import bits, every_dtype, is_alive, python, started, wait_until, write

LIBRARY = """
    #include <redpoll.h>
    REDPOLL_FUNCTION(scale) {
        const DLTensor *x = &call->arguments[0];
        if (call->count != 2 || !redpoll_is(x, kDLFloat, 32)) return "give float32 and a factor";
        float *y = (float *)call->result(call, x->dtype, x->ndim, x->shape);
        double by = *(double *)call->arguments[1].data + OFFSET;
        for (int64_t i = 0; i < redpoll_size(x); i++) y[i] = by * ((float *)x->data)[i];
        return NULL;
    }
    REDPOLL_FUNCTION(explode) { return *(const char *volatile *)(size_t)call->count; }
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")).start_manager() as fleet:
        flags = ["--kind=board", "--allow-code", "--hardware=vulkan:0"]
        fleet.joined = fleet.worker("one", *flags)
        fleet.direct = fleet.listener("two", *flags)
        yield fleet


@pytest.fixture(params=["manager", "direct"])
def lease(request, fleet):
    if request.param == "direct":
        return lambda: redpoll.connect_worker(fleet.direct, timeout=30)
    return lambda: fleet.connect().request("board", timeout=30)


@pytest.fixture
def worker(lease):
    with lease() as worker:
        yield worker


def compiled(name, *flags):
    source = write("library.c", LIBRARY)
    include = f"-I{redpoll.get_include()}"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", include, *flags, source, "-o", name])
    return name


def test_a_worker_describes_itself(worker):
    assert (worker.kind, worker.cores > 0, worker.memory > 2**20) == ("board", True, True)
    assert {redpoll.device.cpu(), redpoll.device.vulkan()} <= set(worker.devices)
    with pytest.raises(redpoll.BadValue, match=r"hexagon:0.*cpu:0.*vulkan:0"):
        worker.device("hexagon")
    with pytest.raises(redpoll.BadValue, match=r"no function nope; it has .*echo"):
        worker.get_function("nope")


def test_values_come_back_as_they_went(worker):
    echo, value = worker.get_function("echo"), [None, 2**80, "é", b"\0", {1: (1.5, True)}]
    assert echo(value) == value
    assert bits(echo(every_dtype())) == bits(every_dtype())
    large = np.arange(3_000_000)
    assert np.array_equal(echo(large), large)
    assert worker.get_function("arguments")(1, b=2) == ((1,), {"b": 2})
    with pytest.raises(TypeError):
        echo(object())


def test_threads_take_turns(worker):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(worker.get_function("echo"), range(200))) == list(range(200))


def test_an_exception_gives_its_type_and_keeps_its_text_on_the_device(fleet):
    with fleet.connect().request("one") as worker, pytest.raises(redpoll.RemoteError) as raised:
        worker.get_function("fail")()
    assert raised.value.type == "KeyError" and "patient" not in str(raised.value)
    fleet.joined.says("patient")


def test_a_worker_outlives_its_functions(worker):
    with pytest.raises(redpoll.WorkerCrashed, match="SIGSEGV"):
        worker.get_function("crash")()
    with pytest.raises(redpoll.RemoteError):
        worker.get_function("no_value")()
    assert worker.get_function("echo")(1) == 1


def test_a_timeout_ends_the_whole_tree(worker, tmp_path):
    worker.get_function("echo")(1)
    with pytest.raises(redpoll.Timeout, match="timeout of 2 s"):
        worker.get_function("hang", timeout=2)(str(tmp_path / "pids"))
    wait_until(lambda: not any(map(is_alive, Path("pids").read_text().split())))
    assert worker.get_function("echo")(1) == 1


def test_files(worker):
    content = os.urandom(3_000_001)
    Path("a b.bin").write_bytes(content)
    worker.upload("a b.bin")
    worker.upload(b"", "é/{*}:..")
    assert (worker.listdir(), worker.listdir("é")) == (["a b.bin", "é"], ["{*}:.."])
    assert worker.get_function("read")("a b.bin") == worker.download("a b.bin") == content
    worker.download("a b.bin", "copy")
    worker.remove("a b.bin")
    worker.remove("é")
    assert worker.listdir() == []
    with pytest.raises(FileNotFoundError, match=r"a b\.bin"):
        worker.download("a b.bin", "copy")
    assert Path("copy").read_bytes() == content


def test_no_path_leads_out_of_the_scratch_folder(worker, tmp_path):
    write("secret", "text")
    worker.get_function("link")("out", str(tmp_path))
    for path in ["../x", "a/../../x", str(tmp_path / "secret"), "out/secret", "a\0b"]:
        for use in [worker.download, worker.listdir, worker.remove, worker.load_module]:
            with pytest.raises(redpoll.BadValue, match="not within"):
                use(path)
        with pytest.raises(redpoll.BadValue, match="not within"):
            worker.upload(b"x" * 2**22, path)
    assert Path("secret").read_text() == "text"


def test_files_and_modules_end_with_the_lease(lease, fleet):
    with lease() as worker:
        worker.upload(b"import os\ndef where(): return os.getpid()", "unique.py")
        pid = worker.load_module("unique.py").get_function("where")()
        assert worker.get_function("where")() == pid
    with pytest.raises(redpoll.BadValue, match="closed"):
        worker.listdir()
    with lease() as worker:
        assert worker.listdir() == [] == list(fleet.folder.rglob("unique.py"))
        assert not is_alive(pid)


def test_a_python_module(worker):
    worker.upload(b"FACTOR = 3", "helper.py")
    worker.upload(b"from helper import FACTOR\ndef f(x): return FACTOR * x", "m.py")
    assert worker.load_module("m.py").get_function("f")(2) == 6
    worker.upload(b"def f(:", "m.py")
    with pytest.raises(redpoll.RemoteError, match="SyntaxError"):
        worker.load_module("m.py")
    assert worker.get_function("f")(3) == 9


def test_a_shared_library(worker):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    worker.upload(compiled("k.so", "-DOFFSET=0"))
    first = worker.load_module("k.so")
    assert bits([first.get_function("scale")(x.T, 2.0)]) == bits([2 * x.T])
    with pytest.raises(redpoll.RemoteError, match="give float32"):
        first.get_function("scale")(1)
    with pytest.raises(redpoll.WorkerCrashed):
        first.get_function("explode")()
    worker.upload(compiled("k.so", "-DOFFSET=1"))
    assert np.array_equal(worker.load_module("k.so").get_function("scale")(x, 2.0), 3 * x)
    assert np.array_equal(first.get_function("scale")(x, 2.0), 2 * x)
    assert 0 < first.time_evaluator("scale", number=100)(x, 2.0).mean < 1
    worker.upload(b"no library", "bad.so")
    with pytest.raises(redpoll.RemoteError, match=r"bad\.so"):
        worker.load_module("bad.so")


def test_the_header_agrees_with_dlpack(worker):
    [dlpack] = Path(np.__file__).parent.parent.glob("tvm_ffi/include/dlpack/dlpack.h")
    worker.upload(compiled("k.so", "-DOFFSET=0", "-include", dlpack))
    assert worker.load_module("k.so").get_function("scale")(np.ones(1, np.float32), 2.0) == [2]


def test_time_evaluator(worker):
    worker.upload(b"calls = []\ndef f(): calls.append(1)\ndef count(): return len(calls)", "m.py")
    module = worker.load_module("m.py")
    assert len(module.time_evaluator("f", redpoll.device.cpu(0), 4, 3)().results) == 3
    assert module.get_function("count")() == 1 + 4 * 3
    found = worker.time_evaluator("sleep", number=2, repeat=3)(0.01)
    assert 0.01 <= found.min <= found.median <= found.max
    assert (found.mean, found.std) == pytest.approx((np.mean(found.results), np.std(found.results)))
    with pytest.raises(redpoll.BadValue, match="number"):
        worker.time_evaluator("sleep", number=0)(0)


def test_ctrl_c_calls_a_call_off_and_keeps_the_lease(fleet):
    script = f"""
        import os, redpoll
        worker = redpoll.connect_manager({str(fleet.admin)!r}).request("one")
        try:
            worker.get_function("hang")(os.path.abspath("pids"))
        except KeyboardInterrupt:
            print(worker.get_function("echo")("after"))
    """
    with started([sys.executable, write("user.py", script)], stdout=subprocess.PIPE) as user:
        wait_until(Path("pids").exists)
        user.send_signal(signal.SIGINT)
        assert user.communicate(timeout=60)[0] == b"after\n"
    assert not any(map(is_alive, Path("pids").read_text().split()))


def test_a_fork_leaves_the_lease_alone_and_can_have_its_own(fleet):
    script = f"""
        import os, sys, redpoll
        manager = redpoll.connect_manager({str(fleet.admin)!r})
        worker = manager.request("one")
        if os.fork() == 0:
            try:
                worker.listdir()
            except redpoll.BadValue as error:
                print(error, len(manager.summary()["leases"]))
            sys.exit()
        os.wait()
        print(worker.get_function("echo")("parent"))
    """
    assert python(script).endswith("a lease can't be used after a fork 1\nparent\n")


def test_a_listening_worker_serves_one_user_at_a_time(fleet):
    with redpoll.connect_worker(fleet.direct), pytest.raises(redpoll.Timeout, match="leased"):
        redpoll.connect_worker(fleet.direct, timeout=0.1)
    with pytest.raises(redpoll.BadValue, match="connect_manager"):
        redpoll.connect_worker(fleet.admin)


@pytest.mark.slow
def test_a_silent_call_outlasts_the_limit_on_silence(fleet):
    start = time.monotonic()
    with fleet.connect().request("one") as worker:
        assert worker.get_function("sleep")(26) is None
    assert time.monotonic() - start > 26


@pytest.mark.slow
def test_a_value_over_2_gib(fleet):
    value = np.zeros(2**31 + 5, np.uint8)
    value[-1] = 7
    with fleet.connect().request("one") as worker:
        back = worker.get_function("echo")(value)
    assert (back.shape, back[-1], np.count_nonzero(back)) == (value.shape, 7, 1)
