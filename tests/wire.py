"""Speaks fleet.proto through Google's gRPC, field by field, so that it can say wrong things too."""

import contextlib
import io
import queue
import re
import struct

import grpc
import numpy as np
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
    return dict(each_field(encoded))


def each_field(encoded):
    stream = io.BytesIO(encoded)

    def number():
        [byte] = stream.read(1)
        return byte if byte < 128 else byte - 128 + (number() << 7)

    while stream.tell() < len(encoded):
        field, kind = divmod(number(), 8)
        yield field, number() if kind == 0 else stream.read(8 if kind == 1 else number())


def schema_of(proto):
    """The messages and enums in a .proto file's text, as `{NAME: {NUMBER: (TYPE, FIELD)}}`."""
    schema, scopes = {}, []
    pattern = r"(\w+) (\w+) \{|(\})|(?:(\w[\w ]*) )?(\w+) = (\d+);"
    for opens, name, closes, kind, field, number in re.findall(pattern, re.sub("//.*", "", proto)):
        if opens:
            scopes.append(scopes[-1] if opens == "oneof" else schema.setdefault(name, {}))
        elif closes:
            scopes.pop()
        else:
            scopes[-1][int(number)] = kind, field
    return schema


def named(schema, kind, encoded):
    """The fields of a message of this `kind` by name, without those that `schema` lacks."""
    found = {}
    for number, value in each_field(encoded):
        if number not in schema[kind]:
            continue
        label, name = schema[kind][number]
        inner = label.split()[-1]
        if isinstance(value, bytes) and inner in schema:
            value = named(schema, inner, value)
        found[name] = [*found.get(name, []), value] if "repeated" in label else value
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


def decoded(whole):
    """The value with these bytes. An array becomes `(DTYPE, SHAPE, BYTES)`."""
    assert whole[:4] == b"RPV\1", whole[:20]
    structure, contents = io.BytesIO(whole[8:]), io.BytesIO(whole)
    contents.seek(8 + int.from_bytes(whole[4:8], "little"))
    dtypes = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", None, "f4", "f8"]

    def number(form="<q"):
        return struct.unpack(form, structure.read(struct.calcsize(form)))[0]

    def value():
        match tag := number("B"):
            case 0 | 1 | 2:
                return [None, False, True][tag]
            case 3 | 5:
                return number("<q" if tag == 3 else "<d")
            case 4:
                return int.from_bytes(structure.read(number()), "little", signed=True)
            case 6:
                return structure.read(number()).decode()
            case 7:
                return contents.read(number())
            case 8 | 9:
                dtype, shape = dtypes[number("B")], [number() for _ in range(number("B"))]
                return dtype, shape, contents.read(np.empty(shape, dtype).nbytes)
            case 11 | 12:
                return (list if tag == 11 else tuple)(value() for _ in range(number()))
        assert tag == 13, tag
        return {value(): value() for _ in range(number())}

    return value()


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
