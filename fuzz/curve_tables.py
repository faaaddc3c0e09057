"""Curves in JSON, JSON Lines, CSV and columns of text."""

from parity_cli.readers.curves import find_curves
from parity_cli.readers.stores.local import MemoryLocation
from tests.formats.reading import FORMATS, read
from tests.formats.test_tables import EXPORT, SAMPLES


def seeds():
    texts = [
        *SAMPLES.values(),
        EXPORT,
        "Title\nstep;loss;lr\n1.000;2,5;1,00E-04\n2.000;N/A;1,00E-04\n",
        "rank,step,split,key,value\n0,1,train,loss,2\n1,1,train,loss,3\n0,1,val,loss,4\n",
        '{"epoch": 0, "_step": 0, "train": {"loss": NaN, "lr": [0.1]}, "run": "a"}\n' * 2,
    ]
    files = [FORMATS / "same/lightning.csv", FORMATS / "trainer/a/trainer_state.json"]
    return [*map(str.encode, texts), *(file.read_bytes() for file in files)]


def parse(data):
    find_curves(MemoryLocation("input", data))
    read(data)
