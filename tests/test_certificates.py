"""A self-signed certificate, as OpenSSL makes it, that is given as its own authority."""

import contextlib
import datetime
import ipaddress
import shlex
from pathlib import Path

import pytest
import redpoll
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from fleets import Fleet
from helpers import run
from servers import Server, free_port


def self_signed(name, *names):
    """Writes NAME.pem and NAME.key."""
    words = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=127.0.0.1")
    extensions = [word for host in names for word in ("-addext", f"subjectAltName={host}")]
    run([*words, *extensions, "-out", f"{name}.pem", "-keyout", f"{name}.key"])


def self_signed_for(name, first_day, last_day):
    """The same for days that count from today, which older OpenSSL has no flags for."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string("CN=127.0.0.1")
    dates = [now + datetime.timedelta(days) for days in (first_day, last_day)]
    host = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, *dates)
    builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
    builder = builder.add_extension(x509.SubjectAlternativeName([host]), critical=False)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    Path(f"{name}.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    Path(f"{name}.key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))


@contextlib.contextmanager
def manager():
    with Fleet() as fleet:
        fleet.start_manager("--cert=own.pem", "--key=own.key")
        yield lambda ca: redpoll.connect_manager(fleet.admin, ca=ca).summary()["workers"]


@contextlib.contextmanager
def redis():
    port, cert, key = free_port(), Path("own.pem").absolute(), Path("own.key").absolute()
    files = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    with Server("--tls-port", port, "--tls-auth-clients", "no", *files):
        yield lambda ca: redpoll.Mapper("m", f"rediss://127.0.0.1:{port}?ca={ca}").keys()


@pytest.mark.parametrize("serving", [manager, redis])
def test_it_is_trusted_and_its_lookalike_is_not(serving):
    self_signed("own", "IP:127.0.0.1"), self_signed("other", "IP:127.0.0.1")
    Path("both.pem").write_text(Path("other.pem").read_text() + Path("own.pem").read_text())
    with serving() as connect:
        assert connect("own.pem") == connect("both.pem") == []
        with pytest.raises(redpoll.Error, match="the certificate itself if it is self-signed"):
            connect("other.pem")


@pytest.mark.parametrize("serving", [manager, redis])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: self_signed("own", "DNS:other.test"), "not valid for name.*subjectAltName"),
        (lambda: self_signed("own"), r"common name \(CN\) does not count"),
        (lambda: self_signed_for("own", -3, -1), "expired.*Renew it"),
        (lambda: self_signed_for("own", 1, 3), "not valid yet.*clock"),
    ],
)
def test_its_names_and_dates_still_count(serving, make, cause):
    make()
    with serving() as connect, pytest.raises(redpoll.Error, match=cause):
        connect("own.pem")
