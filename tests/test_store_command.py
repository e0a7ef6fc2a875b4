import json
from pathlib import Path

import pytest
import redpoll
from helpers import bits, command, every_dtype, f32


@pytest.mark.slow
def test_put_ls_get_rm(store):
    assert "has no values" in command("store", "ls", store.url)
    redpoll.save(every_dtype(), "in.safetensors")
    command("store", "put", store.url, "my models", "a:1", "in.safetensors", "--ttl", "7200")
    command("store", "put", store.url, "my models", "b", "--value", '{"lr": [0.1, null]}')
    mapper = redpoll.Mapper("my models", store.url)
    assert mapper.get("b") == {"lr": [0.1, None]}
    mapper.map({"w": f32(0.1, 2), "text": "\x1b[2J\x9b"}, "c\x1b[2J")
    mapper.map(b"raw", "d")

    assert "my models 4 keys" in command("store", "ls", store.url)
    lines = command("store", "ls", store.url, "my models").splitlines()
    assert [line.split()[0] for line in lines] == ["key", "a:1", "b", r"c\u{1b}[2J", "d"]
    assert lines[1].endswith("in 2 hours") and lines[2].endswith("never")

    get = ["store", "get", store.url, "my models"]
    assert json.loads(command(*get, "b")) == {"lr": [0.1, None]}
    shown = command(*get, "c\x1b[2J")
    assert "<float32 [2]: 0.1, 2>" in shown and not {"\x1b", "\x9b"} & set(shown)
    command(*get, "a:1", "-o", "out.safetensors")
    assert bits(redpoll.load("out.safetensors")) == bits(redpoll.load("in.safetensors"))
    command(*get, "d", "-o", "out.bin")
    assert Path("out.bin").read_bytes() == b"raw"
    assert "not an array" in command(*get, "b", "-o", "out.npz", status=1)

    rm = ["store", "rm", store.url, "my models"]
    assert "--all" in command(*rm, "--help") and "KEYS" in command(*rm, status=2)
    assert "has no value for x" in command(*rm, "x", "b", status=1)
    assert "has no value for b" in command(*get, "b", status=1)
    command(*rm, "--all")
    assert store.footprint() == (0, 0)
