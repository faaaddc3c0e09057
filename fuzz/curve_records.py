"""TensorBoard events and W&B run files, as they are and with their checksums made good."""

from contextlib import suppress

from parity_cli.model.errors import EvidenceError
from tests.formats.encoding import event, history, record, simple, sized, tensor, wandb_file
from tests.formats.reading import FORMATS, read


def seeds():
    files = [file.read_bytes()[:1500] for file in sorted(FORMATS.glob("same/tensorboard*/*"))]
    values = [simple("loss", 2.5), tensor(2, sized(6, bytes(8))), tensor(9, sized(10, b"\x07"))]
    payloads = [event(300, value)[12:-4] for value in values]
    row = history(3, loss=sized(16, b"2.5"), iter=b"\x28\x06", parts=sized(16, b'{"a": [1]}'))
    return [*files, *payloads, row, wandb_file(row, row)]


def parse(data):
    first = event(1, simple("loss", 1))
    for content in (data, first + 2 * record(data), wandb_file(data[:30_000])):
        with suppress(EvidenceError):
            read(content)
