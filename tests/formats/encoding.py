"""Event files and W&B files with chosen contents, for what the real writers do not produce."""

import struct
import zlib

import google_crc32c

from parity_cli.readers.curves.event_records import masked


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def sized(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def record(payload):
    def checksum(content):
        return struct.pack("<I", masked(google_crc32c.value(content)))

    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def event(step, *values):
    counted = b"\x10" + varint(step) if step else b""
    summary = b"".join(sized(1, value) for value in values)
    return record(b"\x09" + struct.pack("<d", 1.7e9 + step) + counted + sized(5, summary))


def simple(tag, value):
    return sized(1, tag.encode()) + b"\x15" + struct.pack("<f", value)


def tensor(dtype, content, shape=b""):
    return sized(1, b"loss") + sized(8, b"\x08" + varint(dtype) + sized(2, shape) + content)


def history(step, **items):
    """A W&B record. Each value is already encoded as a field of its item."""
    encoded = b"".join(sized(1, sized(1, key.encode()) + value) for key, value in items.items())
    return sized(2, encoded + sized(2, b"\x08" + varint(step)))


def wandb_file(*records):
    """Of one block at most."""
    headers = (struct.pack("<IHB", zlib.crc32(b"\1" + r), len(r), 1) for r in records)
    return b":W&B\xe1\xbe\0" + b"".join(map(bytes.__add__, headers, records))
