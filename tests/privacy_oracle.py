"""Masks and noise once more, in Python, from `docs/privacy-design.md` and `docs/formats.md` alone.

`python privacy_oracle.py` prints the known answers that the Rust tests compare themselves with.
"""

import bisect
import hashlib
import itertools
import json
from decimal import Decimal, localcontext

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


def digest(purpose, *fields, length=32):
    hasher = blake3(derive_key_context=f"redpoll 1 {purpose}")
    for field in fields:
        if isinstance(field, int):
            hasher.update(field.to_bytes(8, "little"))
        else:
            field = field.encode() if isinstance(field, str) else field
            hasher.update(len(field).to_bytes(8, "little") + field)
    return hasher.digest(length)


def stream(key, words):
    cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(cipher.update(bytes(8 * words)), "<u8")


def transcript(sites=12, words=20_000):
    """Site i has the secrets of 32 bytes i, i + 100 and i + 200, and the words i, 2i, ..."""
    names, secrets, hashes, signatures = [f"site {i:02}" for i in range(sites)], [], [], []
    for i, name in enumerate(names):
        signer = Ed25519PrivateKey.from_private_bytes(bytes([i] * 32))
        secrets.append(X25519PrivateKey.from_private_bytes(bytes([i + 100] * 32)))
        keys = [key.public_key().public_bytes_raw() for key in (secrets[i], signer)]
        claims = ["run", "", 3, 7, name, bytes([1] * 32), bytes([2] * 32), bytes(32)]
        hashes.append(digest("ticket", *claims, 0, 0, bytes(32), *keys))
        signatures.append(signer.sign(hashes[i]).hex())
    listed, uploads, keys = digest("list", *hashes), [], []
    for i, name in enumerate(names):
        keys.append(digest("private mask", bytes([i + 200] * 32), listed, name, length=16))
        upload = np.arange(1, words + 1, dtype="<u8") * np.uint64(i) + stream(keys[i], words)
        for j in {(i + step) % sites for step in range(-4, 5)} - {i}:
            shared = secrets[i].exchange(secrets[j].public_key())
            key = digest("pair mask", shared, listed, *sorted([name, names[j]]), length=16)
            upload = upload + stream(key, words) if name < names[j] else upload - stream(key, words)
        uploads.append(hashlib.sha256(upload.tobytes()).hexdigest())
    keys = [key.hex() for key in keys]
    return {"list": listed.hex(), "signatures": signatures, "uploads": uploads, "keys": keys}


def table():
    with localcontext(prec=100):
        sums = list(itertools.accumulate((Decimal(-k * k) / 8192).exp() for k in range(833)))
        return [int(total / sums[-1] * 2**128) for total in sums[:-1]]


def noise_block(key, number, count, entries):
    words = map(int, stream(digest("noise block", key, number, length=16), 4 * count + 1000))
    highs = {entry >> 64 for entry in entries}

    def is_one_in(n):
        while (drawn := next(words) % (1 << (n - 1).bit_length())) >= n:
            pass
        return drawn == 0

    while count:
        high = next(words)
        k = bisect.bisect_right(entries, high << 64 | (next(words) if high in highs else 0))
        bits = next(words)
        u, is_negative, first = bits % 2**18, bits >> 18 & 1, bits >> 19
        exponent, trial = u * (u + k * 2**19) * 2**15, 1
        if first <= exponent >> 19:
            uniform = first << 19 | next(words) >> 45
            while uniform < exponent and is_one_in(trial):
                uniform, trial = next(words), trial + 1
        if trial % 2 and (k or u or not is_negative):
            count -= 1
            yield (k * 2**18 + u) * (-1 if is_negative else 1)


def noise(count=70_000):
    """What party "a" adds to a vector of zeros at place 5, with the key [9] * 32."""
    key = digest("release", bytes([9] * 32), "a", 5, bytes([1] * 32), bytes(8 * (count + 2)))
    entries = table()
    values = [*noise_block(key, 0, 65_536, entries), *noise_block(key, 1, count - 65_536, entries)]
    whole = np.array([*values, 0, 0], "<i8").tobytes()
    return {"first": values[:4], "sha256": hashlib.sha256(whole).hexdigest()}


def known_answers():
    return {"transcript": transcript(), "noise": noise()}


if __name__ == "__main__":
    print(json.dumps(known_answers(), indent=1))
