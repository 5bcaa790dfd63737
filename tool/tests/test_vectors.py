"""The vectors of docs/internals/encryption.md follow from its rules, by another library than the one that ships."""

import hmac
import re
import struct

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from harness.paths import ROOT

ALICE, BOB, FIRST_NUMBER, VERSION = 0x1111111111111111, 0x2222222222222223, 5, 7
PRK = hmac.digest(b"seqlane 1", bytes(range(32)), "sha256")


def expand(*fields):
    info = struct.pack("<BQQQQ", *fields)
    first = hmac.digest(PRK, info + b"\1", "sha256")
    return first + hmac.digest(PRK, first + info + b"\2", "sha256")


def seal(material, count, head, text):
    nonce = (int.from_bytes(material[32:44]) ^ count).to_bytes(12)
    return head + AESGCM(material[:32]).encrypt(nonce, text, head)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def pair_id(sender, receiver):
    return receiver ^ (sender << 1 | sender >> 63) % 2**64


def header(kind, length):
    return struct.pack("<BBHIQQH", VERSION << 4 | kind, 0x21, 0, 7, pair_id(ALICE, BOB), 9, length)


def packet(count):
    head = header(8, 30 + 24) + struct.pack("<Q", FIRST_NUMBER * 2**23 + count)
    return seal(expand(1, ALICE, BOB, 1 + 256 * 2, FIRST_NUMBER), count, head, b"ping")


def record(purpose, sender, receiver, number, text):
    head = struct.pack("<BBHQQ", VERSION << 4 | 8, 0, len(text), pair_id(sender, receiver), number)
    material = expand(purpose, sender, receiver, FIRST_NUMBER + 1, number)
    return seal(material, 0, head + struct.pack("<I", crc32c(head)), text)


def vectors():
    return {
        "Alice's fingerprint": expand(0, ALICE, 0, 0, 0)[:4],
        "plain packet": header(0, 30) + b"ping",
        "sealed as the path's first": packet(0),
        "sealed as its second": packet(1),
        "call": record(2, ALICE, BOB, FIRST_NUMBER + 1, b"ping"),
        "answer": record(3, BOB, ALICE, FIRST_NUMBER, b"pong"),
    }


@pytest.mark.bears_load
def test_the_vectors_follow_from_the_rules():
    page = (ROOT / "docs" / "internals" / "encryption.md").read_text()
    shown = dict(re.findall(r"^\| (.+) \| `([0-9a-f]+)` \|$", page, re.MULTILINE))
    assert shown == {name: value.hex() for name, value in vectors().items()}
