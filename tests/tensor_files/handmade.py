"""Files that no real writer would produce."""

import json
import pickle
import struct
import zipfile


def write_safetensors(path, header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(begin, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [end - begin], "data_offsets": [begin, end]}


def write_torch_zip(path, operations, storage=b"", compression=zipfile.ZIP_STORED):
    """An archive whose pickle is these raw operations."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + operations + pickle.STOP)
        archive.writestr("archive/data/0", storage)
    return path


def tensor_operations(offset, shape, strides):
    """The pickle of a uint8 view of storage 0."""

    def plain(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    storage = b"(" + plain("storage") + b"ctorch\nByteStorage\n" + plain("0", "cpu", 1) + b"tQ"
    arguments = storage + plain(offset, shape, strides, False, {})
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tR"
