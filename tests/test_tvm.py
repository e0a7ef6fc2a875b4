"""The manager as a tracker for the real TVM."""

import json
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from fleets import Fleet
from helpers import command, wait_until, write
from servers import free_port

MAGIC = struct.pack("<i", 0x2F271)
SERVER = """
    import signal, sys
    from tvm import rpc
    tracker, port = ("127.0.0.1", int(sys.argv[1])), int(sys.argv[2])
    server = rpc.Server("127.0.0.1", port, port + 50, key="board", tracker_addr=tracker)
    signal.pause()
"""


@pytest.fixture
def tracker():
    with Fleet() as fleet:
        fleet.tvm = int(fleet.start_manager("--tvm-port=0").manager.says(r"at port (\d+)")[1])
        yield fleet


class Peer:
    def __init__(self, fleet):
        self.socket = fleet.enter_context(socket.create_connection(("127.0.0.1", fleet.tvm), 30))
        self.socket.sendall(MAGIC)
        assert self.socket.recv(4) == MAGIC

    def send(self, *request):
        text = json.dumps(request).encode()
        self.socket.sendall(struct.pack("<i", len(text)) + text)
        return self

    def receive(self):
        [size] = struct.unpack("<i", self.socket.recv(4, socket.MSG_WAITALL))
        return json.loads(self.socket.recv(size))


@pytest.mark.slow
def test_stock_servers_and_clients(tracker):
    from tvm import rpc

    program = [sys.executable, write("server.py", SERVER)]
    server = psutil.Process(tracker.start(tracker.tvm, free_port(), program=program).popen.pid)
    tracker.callback(lambda: [child.kill() for child in server.children(recursive=True)])
    client = rpc.connect_tracker("127.0.0.1", tracker.tvm)
    for number in range(3):
        assert client.request("board").get_function("rpc.test.addone")(number) == number + 1
    wait_until(lambda: client.summary()["queue_info"] == {"board": {"free": 1, "pending": 0}})
    assert "board" in client.text_summary()
    assert "tvm:board" in command("status", tracker.admin)


def test_priority_then_age_and_each_offer_once(tracker):
    server, clients = Peer(tracker), [Peer(tracker) for _ in range(4)]
    assert server.send(5, {"key": "server:k", "addr": [None, "9000"]}).receive() == 0
    for client, priority in zip(clients, [1, 5, 1, 9], strict=True):
        assert client.send(4, "k", "user", priority).send(1).receive() == 0
    clients.pop().socket.close()
    wait_until(lambda: server.send(6).receive()[1]["queue_info"]["k"]["pending"] == 3)
    for key in "abcd":
        assert server.send(3, "k", [9000, key], None).receive() == 0
    assert [client.receive() for client in clients] == [[0, ["127.0.0.1", 9000, k]] for k in "bac"]
    assert server.send(7).receive() == ["d"]


def test_it_gives_no_way_to_the_fleet_and_refuses_bad_frames(tracker):
    tracker.worker("pi", "--kind=board")
    assert "pi" not in str(Peer(tracker).send(6).receive())

    def refuses(frame):
        peer = Peer(tracker)
        peer.socket.sendall(frame)
        return peer.socket.recv(1) == b""

    frames = [struct.pack("<i", size) for size in (2**31 - 1, -1)]
    frames += [struct.pack("<i", len(x)) + x for x in (b"[", b"[]", b"[3,1]", b"[" * 100_000)]
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(refuses, frames))
    assert Peer(tracker).send(2).receive() == -1 and tracker.names() == ["pi"]


def test_it_is_off_by_default(fleet):
    listening = psutil.Process(fleet.manager.popen.pid).net_connections()
    assert [connection.laddr for connection in listening] == [("127.0.0.1", fleet.port)]
