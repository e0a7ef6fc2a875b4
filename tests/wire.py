"""Speaks fleet.proto through Google's gRPC, field by field, so that it can say wrong things too."""

import contextlib
import io
import queue
import struct

import grpc
from fleets import token_of


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(**fields):
    """`f1=...` is field 1: an integer, a string, or the bytes of another message."""
    encoded = b""
    for name, value in fields.items():
        tag, value = int(name[1:]) << 3, value.encode() if isinstance(value, str) else value
        is_number = isinstance(value, int)
        encoded += varint(tag if is_number else tag | 2)
        encoded += varint(value) if is_number else varint(len(value)) + value
    return encoded


def fields(encoded):
    """The inverse of `message`, by number. A float stays its bytes."""
    found, stream = {}, io.BytesIO(encoded)

    def number():
        [byte] = stream.read(1)
        return byte if byte < 128 else byte - 128 + (number() << 7)

    while stream.tell() < len(encoded):
        field, kind = divmod(number(), 8)
        found[field] = number() if kind == 0 else stream.read(8 if kind == 1 else number())
    return found


def encoded(value):
    """The encoding of a value of None, False, integers, strings, bytes, lists and dicts."""
    contents = []

    def structure(x):
        match x:
            case None | False:
                return bytes([x is False])
            case int():
                return struct.pack("<Bq", 3, x)
            case str():
                return struct.pack("<BQ", 6, len(x)) + x.encode()
            case bytes():
                contents.append(x)
                return struct.pack("<BQ", 7, len(x))
            case list():
                return struct.pack("<BQ", 11, len(x)) + b"".join(map(structure, x))
        entries = (structure(key) + structure(item) for key, item in x.items())
        return struct.pack("<BQ", 13, len(x)) + b"".join(entries)

    head = structure(value)
    return b"RPV\1" + struct.pack("<I", len(head)) + head + b"".join(contents)


class Stream(contextlib.AbstractContextManager):
    def __init__(self, call):
        self.outbox = queue.SimpleQueue()
        self.answers = call(iter(self.outbox.get, None))
        self.send = self.outbox.put

    def ask(self, frame):
        self.send(frame)
        return next(self.answers)

    def __exit__(self, *_):
        self.send(None)


class Peer(contextlib.ExitStack):
    def __init__(self, fleet, url_file=None, token=None):
        super().__init__()
        trusted = fleet.certificate.read_bytes()
        options = {
            "grpc.ssl_target_name_override": "redpoll",
            "grpc.enable_http_proxy": 0,
            "grpc.use_local_subchannel_pool": 1,
        }
        credentials = grpc.ssl_channel_credentials(trusted)
        channel = grpc.secure_channel(f"127.0.0.1:{fleet.port}", credentials, options.items())
        self.channel = self.enter_context(channel)
        token = token or token_of(url_file)
        self.terms = {"metadata": [("authorization", f"Bearer {token}")], "timeout": 60}

    def call(self, method, request=b""):
        """The first answer."""
        return self.stream(method).ask(request)

    def stream(self, method):
        call = self.channel.stream_stream(f"/redpoll.fleet.v1.Manager/{method}")
        stream = Stream(lambda requests: call(requests, **self.terms))
        self.callback(stream.send, None)
        return stream

    def unary(self, method, request=b""):
        call = self.channel.unary_stream(f"/redpoll.fleet.v1.Manager/{method}")
        return call(request, **self.terms)

    def join(self, name, secret=b"s" * 16, version="1", capabilities=()):
        self.capabilities = b"".join(message(f13=name) for name in capabilities)
        profile = message(f1=name, f2="fake", f6=version, f9=1) + self.capabilities
        summonses = self.unary("Join", message(f1=profile, f2=secret))
        summonses.initial_metadata()
        return summonses

    def serve(self, summonses, answer):
        """Is a run's client until the run is gone, and yields each call that it has answered."""
        with contextlib.suppress(grpc.RpcError, ValueError):
            for summons in summonses:
                with self.stream("Attend") as session:
                    session.send(message(f5=summons)), session.send(message(f6=self.capabilities))
                    for frame in session.answers:
                        if 17 not in fields(frame):
                            continue  # It holds more of the last request's body.
                        is_a_call = fields(fields(frame)[17]).get(6) == 3
                        for reply in answer if is_a_call else [message(f1=1, f7=b"")]:
                            session.send(reply)
                        if is_a_call:
                            yield frame
