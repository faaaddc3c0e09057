"""Recorded batch streams, read and compared."""

import tempfile

from parity_cli.checks.batches.compare import compare_streams
from parity_cli.model.strict_json import dumps
from parity_cli.readers.batches import read_batch_stream
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.terms import Terms
from parity_cli.testing import record_batches


def seeds():
    streams = [{"ids": [[n, 2]], "text": "a"} for n in range(3)], [(1.5, None)], []
    with tempfile.TemporaryDirectory() as folder:
        return [record_batches(folder, stream).read_bytes() for stream in streams]


_OTHER = read_batch_stream(MemoryLocation("other", seeds()[0]))


def parse(data):
    stream = read_batch_stream(MemoryLocation("batches.jsonl", data))
    dumps(compare_streams(_OTHER, stream, Terms(), 3)[0])
