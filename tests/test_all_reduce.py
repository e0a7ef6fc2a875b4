import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import redpoll
from helpers import f32, started, wait_until, write
from redpoll import Mapper


def together(mappers, call):
    """Each Mapper's result, or its exception."""
    with ThreadPoolExecutor(len(mappers)) as pool:
        futures = [pool.submit(call, n, mapper) for n, mapper in enumerate(mappers)]
    return [future.exception() or future.result() for future in futures]


@pytest.mark.slow
def test_processes_get_the_same_bits_at_each_step_and_leave_little(store):
    script = """
        import random, sys, time
        import numpy as np, redpoll

        rank = int(sys.argv[2])
        mapper = redpoll.Mapper("grads", sys.argv[1], f"rank {rank}")
        for step in range(30):
            length = 300_000 if step % 5 == 0 else 10
            all = np.random.default_rng(step).standard_normal((4, length), np.float32)
            time.sleep(random.Random(4 * step + rank).random() / 100)
            mean = mapper.all_reduce(all[rank], "mean", peers=4, step=step)
            assert mean.tobytes() == (sum(all.astype(float)) / 4).astype("f4").tobytes()
    """
    command = [sys.executable, write("peer.py", script), store.url]
    with ExitStack() as stack:
        peers = [stack.enter_context(started([*command, rank])) for rank in "0123"]
        assert [peer.wait(120) for peer in peers] == [0] * 4
    count, size = store.footprint()
    assert count <= 3 and size < 5000
    assert Mapper("grads", store.url).keys() == []


@pytest.mark.parametrize("step", [None, 0], ids=["counted", "always 0"])
def test_calls_are_kept_apart_without_new_steps(store, step):
    def play(rank, mapper):
        return [mapper.all_reduce(10 * turn + rank, peers=3, step=step) for turn in range(10)]

    for _job in range(2):
        mappers = [Mapper("m", store.url) for _ in range(3)]
        assert together(mappers, play) == [list(range(3, 300, 30))] * 3


def test_a_timeout_says_who_came_and_can_be_tried_again(store):
    a, b, c = (Mapper("m", store.url, key) for key in "abc")
    with pytest.raises(TimeoutError):
        c.all_reduce(100, peers=3, step=4, timeout=0)
    with pytest.raises(TimeoutError):
        a.all_reduce(1, peers=3, step=3, timeout=0.05)
    with pytest.raises(redpoll.Timeout, match=r"step 3 .* 2 of 3 peers arrived \(a, b\)") as late:
        b.all_reduce(2, peers=3, step=3, timeout=0.05)
    assert late.value.arrived == ["a", "b"] and "c at step 4" in str(late.value)
    assert c.all_reduce(4, peers=3, step=3) == 7
    assert a.all_reduce(1, peers=3, step=3, timeout=0.1) == 7
    with pytest.raises(redpoll.BadValue, match="with another value that this peer gave it before"):
        b.all_reduce(20, peers=3, step=3)


@pytest.mark.slow
def test_what_a_killed_job_left_does_not_count(store):
    code = f"import redpoll; redpoll.Mapper('m', {store.url!r}).all_reduce([1] * 9000, peers=2)"

    def has_come():
        with Mapper("m", store.url) as onlooker, pytest.raises(redpoll.Timeout) as late:
            onlooker.all_reduce(0, peers=2, step=99, timeout=0)
        return "at step 0" in str(late.value)

    with started([sys.executable, "-c", code]):
        wait_until(has_come)
    mappers = [Mapper("m", store.url) for _ in range(2)]
    with pytest.raises(redpoll.Timeout, match="1 of 2"):
        mappers[0].all_reduce(0, peers=2, timeout=0.3)
    assert together(mappers[1:], lambda _, m: m.all_reduce(5, peers=2)) == [5]
    wait_until(lambda: store.footprint()[1] < 10_000)


def test_a_restarted_peer_gets_the_result_that_the_others_got(store):
    a, b = Mapper("m", store.url, "a"), Mapper("m", store.url, "b")
    assert together([a, b], lambda n, m: m.all_reduce(n + 1, peers=2, step=7)) == [3, 3]
    b.close()
    b = Mapper("m", store.url, "b")
    # So far it could as well be the first of a job that starts anew.
    with pytest.raises(redpoll.Timeout):
        b.all_reduce(200, peers=2, step=7, timeout=0.1)
    steps = [[8], [7, 8]]
    play = lambda n, m: [m.all_reduce(s, peers=2, step=s) for s in steps[n]]  # noqa: E731
    assert together([a, b], play) == [[16], [3, 16]]


def test_one_too_many_gets_the_same_bits():
    mappers = [Mapper("m", key=key) for key in "abc"]
    time.sleep(0.01)
    results = together(mappers, lambda n, m: m.all_reduce(10**n, peers=2, step=0))
    assert results in [[total] * 3 for total in (11, 101, 110)]


def test_a_device_that_is_back_under_another_key_counts_once(server):
    first = Mapper("m", server.url, "first")
    code = f"import redpoll; redpoll.Mapper('m', {server.url!r}).all_reduce(100, peers=3)"
    with started([sys.executable, "-c", code]) as vanished:
        wait_until(lambda: server.client.keys("*steps*"))
        # Its claim lasts, as it would on another machine.
        vanished.send_signal(signal.SIGSTOP)
        time.sleep(0.01)
        mappers = [first, Mapper("m", server.url), Mapper("m", server.url)]

        def play(n, mapper):
            time.sleep(n == 2)
            return mapper.all_reduce([1, 100, 10][n], peers=3)

        assert together(mappers, play) == [111] * 3


def test_threads_of_one_mapper_are_in_different_steps(store):
    def play(n, mapper):
        return [mapper.all_reduce(step, peers=2, step=step) for step in range(n // 2, 40, 2)]

    results = together([Mapper("m", store.url), Mapper("m", store.url)] * 2, play)
    assert results == [list(range(0, 80, 4))] * 2 + [list(range(2, 80, 4))] * 2
    errors = together([Mapper("m")] * 2, lambda _, m: m.all_reduce(1, peers=2, timeout=1))
    assert any("a Mapper of its own" in str(error) for error in errors)


def test_all_hear_of_a_misfit_and_go_on(store):
    mappers = [Mapper("m", store.url, key) for key in "abc"]
    for error in together(mappers, lambda n, m: m.all_reduce(np.ones(1 + (n == 1)), peers=3)):
        assert isinstance(error, redpoll.BadUpdate) and error.peer == "b"
    for error in together(mappers, lambda n, m: m.all_reduce(np.int8(100), peers=3)):
        assert "overflows int8" in str(error)
    results = together(mappers, lambda n, m: m.all_reduce(n, "max" if n else "min", peers=3))
    assert any("disagree" in str(result) for result in results)
    assert together(mappers, lambda n, m: m.all_reduce(n, peers=3)) == [3] * 3


def test_each_gets_the_kind_that_it_gave():
    import torch

    values = [{"x": f32(1), "y": (2,)}, {"y": [3], "x": torch.ones(1)}]
    results = together([Mapper("m"), Mapper("m")], lambda n, m: m.all_reduce(values[n], peers=2))
    assert repr(results) == repr([{"x": f32(2), "y": (5,)}, {"y": [5], "x": torch.tensor([2.0])}])


def test_ctrl_c_ends_the_wait(server):
    code = (
        f"import redpoll; redpoll.Mapper('m', {server.url!r}).all_reduce(1, peers=2, timeout=None)"
    )
    with started([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as peer:
        wait_until(lambda: server.client.keys("*steps*"))
        peer.send_signal(2)
        assert "KeyboardInterrupt" in peer.communicate(timeout=20)[1]
    assert server.footprint() == (0, 0)
