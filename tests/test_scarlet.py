import numpy as np
import pytest
import redpoll
from helpers import f32, wait_until
from redpoll.compat.scarlet import Federator, Mapper
from servers import Server, free_port


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("HOST", "PORT", "AUTH_TOKEN", "DB_HOST", "DB_PORT", "DB_PWD"):
        monkeypatch.delenv(f"REDIS_{name}", raising=False)


def test_a_scarlet_script(monkeypatch):
    monkeypatch.setenv("NODE_ADDRESS", "10.0.0.7:80")
    a, b = Mapper("m", description="gradients"), Mapper(scarletName="m")
    assert a._registerNewKey(a.key) and a._registerNewKey(a.key) and a.key == "10.0.0.7:80"
    assert a.Map(f32(1, 5), a.key) == b.Map(f32(2, 3), "b") == ([True], True, None)
    assert b._registerNewKey("silent") and b.refresh() is None
    gathered, ok, error = b.AllGather(f32(0, 0))
    assert (list(gathered), ok, error) == (["10.0.0.7:80", "b"], True, None)
    results = [a.Reduce(f32(4, 4), op)[0].tolist() for op in (a.SUM, a.MUL, Mapper.MAX, Mapper.MIN)]
    assert results == [[7, 12], [8, 60], [4, 5], [1, 3]]
    assert [a.performOperation(2, 3, op) for op in [*a.opArray, "pow"]] == [5, 6, 3, 2, None]
    assert a.resetAll(7) == ([True, True], None) and a.Reduce(0, a.SUM) == (14, True, None)
    assert a.clearAll() == ([True, True], None) and a.AllGather() == ({}, True, None)


def test_dtypes_promote_but_shapes_must_match():
    mapper = Mapper("m")
    mapper.Map(np.array([1, 2]), "a")
    mapper.Map(f32(0.5, 0.5), "b")
    assert mapper.Reduce(np.zeros(2), mapper.SUM)[0].tolist() == [1.5, 2.5]
    mapper.clearAll()
    mapper.Map(np.array([1, 2]), "a")
    assert mapper.Reduce(0.5, mapper.SUM)[0].tolist() == [1.5, 2.5]
    for local, op in [(np.zeros(1), mapper.SUM), ({"w": 1}, mapper.SUM), (0, pow)]:
        value, ok, error = mapper.Reduce(local, op)
        assert (value, ok) == (None, False) and isinstance(error, redpoll.BadValue)
    assert mapper.Map(object(), "a")[:2] == ([False], False)


def test_a_federator_never_counts_its_own_result():
    Mapper("m").Map(f32(1), "a")
    federator = Federator("m", Mapper.SUM)
    assert federator.Aggregate(f32(10)) == federator.Aggregate(f32(10)) == (11, True, None)
    assert Mapper("m").AllGather()[0] == {"a": 1, "global": 11}


@pytest.mark.parametrize(
    "names", [("HOST", "PORT", "AUTH_TOKEN"), ("DB_HOST", "DB_PORT", "DB_PWD")]
)
def test_the_environment_names_the_store(monkeypatch, names):
    with Server(password="p@%41") as server:
        for name, value in zip(names, ("127.0.0.1", server.port, "p@%41"), strict=True):
            monkeypatch.setenv(f"REDIS_{name}", str(value))
        assert Mapper("m").Map(1, "kept")[1] and server.client.dbsize() > 0
        monkeypatch.setenv("SCARLET_DATA_EXPIRY", "0.1")
        assert Mapper("m").Map(1, "brief")[1]
        wait_until(lambda: Mapper("m").AllGather()[0] == {"kept": 1})


def test_a_store_that_is_down_is_never_ok(monkeypatch):
    monkeypatch.setenv("REDIS_HOST", "127.0.0.1")
    monkeypatch.setenv("REDIS_PORT", str(free_port()))
    m = Federator("m", Mapper.SUM)
    for _, ok, error in (m.Map(1, "a"), m.AllGather(1), m.Reduce(1, m.SUM), m.Aggregate(1)):
        assert ok is False and isinstance(error, redpoll.StoreError)
    assert all(isinstance(error, redpoll.StoreError) for _, error in (m.resetAll(1), m.clearAll()))
    assert m._registerNewKey("a") is False
