"""Files of log-probabilities, read and compared."""

import json

from parity_cli.checks.logprobs.judging import compare_sequences
from parity_cli.model.strict_json import dumps
from parity_cli.readers.logprobs.fields import Fields
from parity_cli.readers.logprobs.rows import read_json_sequences
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.terms import Terms

_ROW = {"id": 1, "logprobs": [-0.5, -2.0], "mask": [1, 1], "token_ids": [3, 4]}
_ENTRIES = [{"token": "a", "logprob": -0.5}, {"token": "b", "logprob": -2.0}]


def seeds():
    documents = [
        _ROW,
        [_ROW, _ROW],
        {key: [value] for key, value in _ROW.items()},
        {"choices": [{"logprobs": {"content": _ENTRIES}}]},
        {"choices": [{"logprobs": {"token_logprobs": [None, -2.0], "tokens": ["a", "b"]}}]},
        {"meta_info": {"output_token_logprobs": [[-0.5, 3, None]]}},
    ]
    return [json.dumps(document).encode() + b"\n" for document in documents]


def parse(data):
    files = MemoryLocation("a", seeds()[0]), MemoryLocation("b", data)
    fields = tuple(map(Fields, files))
    streams = tuple(map(read_json_sequences, files, fields))
    dumps(compare_sequences([("", streams, fields)], Terms())[0])
