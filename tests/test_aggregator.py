import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import redpoll
from helpers import bits, every_dtype, f32, python


def test_the_order_of_arrival_does_not_count():
    updates = {"B": f32(1e8, 1e30), "a": f32(1, -1e30), "é": f32(-1e8, 1)}
    for order in itertools.permutations(updates):
        aggregator = redpoll.Aggregator()
        for peer in order:
            aggregator.contribute(peer, updates[peer], samples=1)
        assert aggregator.peers == ["B", "a", "é"]
        assert bits([aggregator.aggregate().model]) == bits([f32(1 / 3, 1 / 3)])


@pytest.mark.parametrize("memory", [None, 0])
def test_updates_are_copied_and_a_peer_may_replace_its_own(memory):
    aggregator, x = redpoll.Aggregator(memory=memory), f32(100)
    aggregator.contribute("a", x, samples=7)
    x[0] = 1
    aggregator.contribute("a", redpoll.Update(x, 1))
    x[0] = 3
    aggregator.contribute("b", x, samples=1)
    x[0] = np.nan
    out = aggregator.aggregate()
    assert (out.model.tolist(), out.samples) == ([2], 2)
    with pytest.raises(redpoll.BadValue, match="no updates"):
        aggregator.aggregate()


def test_a_file_is_copied_too():
    aggregator = redpoll.Aggregator()
    redpoll.save(f32(4), "a.npy")
    aggregator.contribute("a", "a.npy", 1)
    os.truncate("a.npy", 0)
    assert aggregator.aggregate().model == 4


@pytest.mark.parametrize(
    ("model", "samples"),
    [(f32(9), 0), (f32(9), -5), (f32(9), 2.5), (f32(9), None), (f32(np.nan), 1), (f32(9, 9), 1)],
)
def test_a_refusal_leaves_the_round_as_it_was(model, samples):
    aggregator = redpoll.Aggregator()
    aggregator.contribute("a", f32(1), 1)
    aggregator.contribute("b", f32(3), 1)
    for peer in ("a", "c"):
        with pytest.raises(redpoll.BadUpdate, match=f"update of {peer}"):
            aggregator.contribute(peer, model, samples)
    assert aggregator.aggregate().model == 2


def test_a_refused_first_update_is_no_reference():
    aggregator = redpoll.Aggregator("median")
    with pytest.raises(redpoll.BadUpdate, match="NaN"):
        aggregator.contribute("0", f32(np.nan, 0), 1)
    for x in (1, 2, 3, 4):
        aggregator.contribute(str(x), f32(x), 1)
    with pytest.raises(redpoll.BadUpdate, match="NaN"):
        aggregator.contribute("5", f32(np.nan), 1)
    assert aggregator.aggregate().model == 2.5


def test_neither_the_given_model_nor_a_result_is_shared_with_the_aggregator():
    start = np.zeros(10_000, np.float32)
    aggregator = redpoll.Aggregator("fedavgm:lr=0.5,momentum=0", model=start)
    start += 9
    for expected in (0.5, 0.75):
        aggregator.contribute("a", np.ones_like(start), 1)
        out = aggregator.aggregate().model
        assert (out == expected).all()
        out += 9
    assert (aggregator.model == 0.75).all()


def test_threads_may_share_an_aggregator():
    aggregator = redpoll.Aggregator(memory=1 << 20)
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda n: aggregator.contribute(str(n), np.full(9999, n * 1.0), 1), range(101))
        )
    assert (aggregator.aggregate().model == 50).all()


@pytest.mark.parametrize(
    "strategy", ["fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad", "krum"]
)
def test_a_snapshot_at_any_point_changes_no_bit(strategy):
    def play(pause):
        model = None if strategy in ("fedavg", "krum") else every_dtype()
        aggregator, results = redpoll.Aggregator(strategy, model, buffers=["float16.2"]), []
        for round in range(3):
            for peer in range(3):
                aggregator.contribute(
                    str(peer), every_dtype(3 * round + peer), peer + 1, {"x": peer}
                )
                aggregator = pause(aggregator)
            out = aggregator.aggregate()
            results.append((bits(out.model), out.samples, out.metrics))
            aggregator = pause(aggregator)
        return results

    assert play(lambda a: redpoll.Aggregator.restore(a.snapshot())) == play(lambda a: a)


def test_a_damaged_snapshot_is_refused():
    whole = redpoll.Aggregator("fedadam", {"w": f32(1)}).snapshot()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            with pytest.raises(redpoll.BadValue, match="damaged"):
                redpoll.Aggregator.restore(damaged)


def test_memory_does_not_grow_with_the_peers():
    growth = python("""
        import numpy as np, redpoll, subprocess, os
        rss = lambda: int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))
        aggregator, x = redpoll.Aggregator(memory=8 << 20), np.ones(1 << 20, np.float32)
        before = rss()
        for peer in range(100):
            aggregator.contribute(str(peer), x, 1)
        print((rss() - before) // 1024)
        assert (aggregator.aggregate().model == 1).all()
    """)
    assert int(growth) < 40


def test_a_full_disk_costs_only_the_update_that_did_not_fit():
    printed = python("""
        import numpy as np, redpoll, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        aggregator = redpoll.Aggregator(memory=0)
        aggregator.contribute("a", np.ones(10_000), 1)
        try:
            aggregator.contribute("b", np.zeros(10_000), 1)
        except OSError as error:
            print(error)
        print(aggregator.aggregate().model.mean())
    """)
    assert "cannot write a temporary file" in printed
    assert printed.endswith("1.0\n")
