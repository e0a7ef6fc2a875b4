"""Each guard of docs/security.md."""

import contextlib
import random
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import redpoll
import trustme
from fleets import Fleet, Relay, token_of
from helpers import command, wait_until
from wire import Peer, message


def code_of(answers):
    with pytest.raises(grpc.RpcError) as raised:
        next(answers)
    return raised.value.code().name


def is_closed(connection, seconds):
    connection.settimeout(seconds)
    try:
        while connection.recv(1 << 16):
            pass
    except TimeoutError:
        return False
    except OSError:
        pass
    return True


def test_secrets_are_for_their_owner_alone(fleet):
    fleet.worker("pi")
    command("token", "issue", fleet.admin, "own", "-o", "own.url")
    files = [fleet.join, fleet.admin, Path("own.url"), Path(".redpoll/pi/identity")]
    files += [Path("manager/manager", name) for name in (".", "key.pem", "tokens")]
    assert [file.stat().st_mode & 0o077 for file in files] == [0] * len(files)
    assert token_of("own.url").encode() not in Path("manager/manager/tokens").read_bytes()


def test_each_role_does_only_its_own(fleet):
    command("token", "issue", fleet.admin, "user", "--role=lease", "-o", "lease.url")
    admins = {"IssueToken", "ListTokens", "RevokeToken", "ReleaseName"}
    for url, refused in [
        (fleet.join, {"Lease", "Summarize", *admins}),
        ("lease.url", {"Join", "Attend", *admins}),
        (fleet.admin, {"Join", "Attend"}),
    ]:
        with Peer(fleet, url) as peer:
            assert {code_of(peer.unary(method)) for method in refused} == {"PERMISSION_DENIED"}
    with Peer(fleet, token="admin-0") as peer:
        assert code_of(peer.unary("Summarize")) == "UNAUTHENTICATED"
    with pytest.raises(redpoll.AccessDenied, match="join token can't lease"):
        redpoll.connect_manager(fleet.join).request()
    assert redpoll.connect_manager("lease.url").summary()["workers"] == []


def test_a_name_with_a_token_of_its_own_needs_that(fleet):
    command("token", "issue", fleet.admin, "north", "--worker=north", "--out=north.url")
    assert "token of its own" in fleet.worker("north", "--dir=thief", waits=False).ends(1)
    fleet.worker("north", url="north.url")


@pytest.mark.slow
def test_a_name_belongs_to_its_first_device(fleet):
    first = fleet.worker("pi", "--kind=board")
    for name, flags, why in [
        ("pi", [], "belongs to another device"),
        ("board", [], "kind of other workers"),
        ("other", ["--kind=pi"], "name of another worker"),
    ]:
        assert why in fleet.worker(name, "--dir=thief", *flags, waits=False).ends(1)
    first.kill()
    fleet.manager.kill().start().says("listening")
    assert "another device" in fleet.worker("pi", "--dir=thief", waits=False).ends(1)
    first.start().says("has joined")
    command("release", fleet.admin, "pi")
    assert "released" in first.ends(1)
    fleet.worker("pi", "--dir=thief")


def test_a_device_cannot_attend_anothers_lease(fleet):
    with Peer(fleet, fleet.join) as owner, Peer(fleet, fleet.join) as thief:
        summonses, _its_own = owner.join("pi"), thief.join("thief")
        with ThreadPoolExecutor(1) as pool:
            leased = pool.submit(fleet.connect().request, "pi", timeout=30)
            summons = message(f5=next(summonses))
            stolen = thief.stream("Attend")
            stolen.send(summons)
            stolen.send(message(f6=message(f1="thief")))
            assert list(stolen.answers) == [] and not leased.done()
            attended = owner.stream("Attend")
            attended.send(summons)
            attended.send(message(f6=message(f1="pi")))
            assert leased.result().name == "pi"


@pytest.mark.slow
def test_tokens_are_issued_listed_and_revoked(fleet):
    url = command("token", "issue", fleet.admin, "north's", "--worker=north").strip()
    assert "for the worker north alone" in fleet.worker("south", url=url, waits=False).ends(1)
    north = fleet.worker("north", url=url)
    fleet.worker("south")
    assert "north's" in command("token", "list", fleet.admin)
    assert "is taken" in command("token", "issue", fleet.admin, "north's", status=1)
    command("token", "revoke", fleet.admin, "north's")
    assert "revoked" in north.ends(1)
    assert fleet.names() == ["south"]
    fleet.manager.kill().start().says("listening")
    assert "revoked" in north.start().ends(1)


def test_revoking_a_user_ends_the_lease(fleet):
    fleet.worker("pi")
    command("token", "issue", fleet.admin, "user", "--role=lease", "-o", "lease.url")
    worker = redpoll.connect_manager("lease.url").request("pi")
    command("token", "revoke", fleet.admin, "user")
    assert fleet.connect().request("pi", timeout=30).name == "pi"
    with pytest.raises(redpoll.WorkerLost):
        worker.listdir()


@pytest.mark.slow
def test_tokens_reach_no_log_and_no_wire(fleet):
    url, token = fleet.admin.read_text().strip(), token_of(fleet.admin)
    with Relay(fleet.port, records=True) as line:
        fleet.worker("pi", "--via", line.address, url=fleet.join.read_text())
        manager = redpoll.connect_manager(url, via=line.address)
        assert manager.request().get_function("echo")("in the clear") == "in the clear"
    assert line.seen and b"in the clear" not in line.seen
    said = [repr(manager), repr(redpoll.FleetRunner(url)), line.seen.decode("latin-1")]
    said += [command("status", url), command("token", "list", url, "--json")]
    for wrong in [url[:-1], url[1:], url[10:], token, url.replace("@", "0@"), url + "/x"]:
        said.append(command("status", wrong, status=1))
    said += [command("status", url, url, status=2), command("manager", "--listen", url, status=1)]
    said.append(command("worker", url, "--join", url, status=1))
    said += [process.log for process in fleet.processes]
    assert [text for text in said if token in text or token_of(fleet.join) in text] == []


def test_another_certificate_is_refused(fleet):
    url = fleet.admin.read_text().strip()
    with pytest.raises(redpoll.CannotConnect, match="fingerprint"):
        redpoll.connect_manager(url[:-64] + "0" * 64)
    with pytest.raises(redpoll.CannotConnect, match="not trusted"):
        redpoll.connect_manager(url[:-65])


def test_ones_own_certificate():
    for name in ("other", "own"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(f"{name}.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("key.pem")
    with Fleet() as fleet:
        fleet.start_manager("--cert=cert.pem", "--key=key.pem").worker("pi", "--ca=own.pem")
        assert redpoll.connect_manager(fleet.admin, ca="own.pem").request().name == "pi"
        for ca in (None, "other.pem"):
            with pytest.raises(redpoll.CannotConnect, match="not trusted"):
                redpoll.connect_manager(fleet.admin, ca=ca)
    assert "own.pem" in command("manager", "--cert=own.pem", "--key=key.pem", status=1)


def tls(port):
    context = ssl.create_default_context(cafile="manager/manager/certificate.pem")
    context.set_alpn_protocols(["h2"])
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    return context.wrap_socket(connection, server_hostname="redpoll")


def test_a_frame_that_claims_2_gib_is_refused(fleet):
    def frame(kind, flags, stream, body):
        return struct.pack(">I", len(body))[1:] + struct.pack(">BBI", kind, flags, stream) + body

    headers = {
        ":method": "POST",
        ":scheme": "https",
        ":path": "/redpoll.fleet.v1.Manager/Join",
        "content-type": "application/grpc",
        "authorization": f"Bearer {token_of(fleet.join)}",
    }
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    manager = psutil.Process(fleet.manager.popen.pid)
    with tls(fleet.port) as connection:
        before = manager.memory_info().vms
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b""))
        connection.sendall(frame(1, 4, 1, block) + frame(0, 0, 1, struct.pack(">BI", 0, 2**31)))
        reader, kind = connection.makefile("rb"), None
        while kind != 1:
            head = reader.read(9)
            kind, flags, _ = head[3], head[4], reader.read(int.from_bytes(head[:3]))
        assert flags & 1, "the answer ends the call"
        assert manager.memory_info().vms - before < 2**30


def test_a_worker_refuses_wrong_requests_and_serves_on(fleet):
    fleet.worker("pi", "--max-upload=1G")
    echo = message(f1=message(f1="echo"))
    with Peer(fleet, fleet.admin) as peer:
        session = peer.stream("Lease")
        assert b"pi" in session.ask(message(f4=b""))
        for frame, why in [
            (message(f2=2**31, f10="large"), b"max-upload"),
            (message(f2=2**63, f16=echo), b"max-upload"),
            (message(f2=1, f3=b"long", f10="x"), b"longer than its head"),
            (message(f10="../x"), b"not within"),
            (message(f2=4, f3=b"\x80\x04N.", f16=echo), b"value"),
            (message(f4=b""), b"does not know"),
        ]:
            assert why in session.ask(message(f1=1) + frame)
        session.send(message(f1=2, f3=bytes(2**21)))
        assert fleet.connect().request("pi", timeout=30).listdir() == []


def test_noise_harms_no_manager(fleet):
    rng = random.Random(0)
    for connect in (tls, lambda port: socket.create_connection(("127.0.0.1", port))):
        with connect(fleet.port) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(rng.randbytes(5000))
            assert is_closed(connection, 15)
    with Peer(fleet, fleet.join) as peer:
        assert code_of(peer.join("x" * 2000)) == code_of(peer.join("x", b"")) == "INVALID_ARGUMENT"
        calls = [peer.stream("Pulse") for _ in range(17)]
        wait_until(lambda: any(call.answers.done() for call in calls))
        assert [c.answers.code().name for c in calls if c.answers.done()] == ["RESOURCE_EXHAUSTED"]
    assert fleet.names() == [] and "panic" not in fleet.manager.log


@pytest.mark.slow
def test_idle_strangers_are_capped_and_keep_nobody_out(fleet):
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (4096, 4096))
    manager = psutil.Process(fleet.manager.popen.pid)
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", fleet.port)
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(1500)]
        assert fleet.names() == []
        # Those thrown out close a moment later, and long before the 10 s after which all would.
        wait_until(lambda: manager.num_fds() < 1100, 3)
        assert is_closed(idle[0], 1) and is_closed(idle[-1], 20)
