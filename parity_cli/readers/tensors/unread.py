"""Files that hold weights in a format that parity does not read."""

import re
from collections.abc import Collection

from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.readers.tensors.pieces import LFS_POINTER

UNREAD = "in a format that parity does not read"
OPAQUE = "data of an unknown kind"
LISTED_WEIGHTS = ("weights.json", "weights.txt", "weights.parquet", "model_weights.json")

_EXPORTS = r"gguf|ggml|onnx|ort|tflite|pte|pt2|engine|mlmodel"
_NAMES = lazy_regex(
    rf".*\.({_EXPORTS}|h5|hdf5|keras|ot|nemo|pdparams|params|weights|caffemodel|eqx|t7|jld2)"
    r"|.*\.data-\d+-of-\d+"
    r"|.*\.(safetensors|pt|pth|ckpt|npz|npy|msgpack|gguf|onnx|h5)(\.(gz|zst|xz|bz2|zip|tar))+"
    r"|([\w-]*[_-])?(model|weights?|params|checkpoint|ckpt|state_dict|ema|lora|adapter)[\w.-]*"
    r"\.(bin|dat|pb|pkl|pickle|joblib|zip|tar|tgz|gz|zst|xz|bz2)",
    re.IGNORECASE,
)
_LOG = lazy_regex(r".*\.(jsonl?|csv|log|txt|out)\.(gz|zst|xz|bz2)|events\.out\..*")
# HDF5, TensorFlow Lite, ExecuTorch, Keras, and a pickle of arrays.
_STARTS = lazy_regex(
    rb"\x89HDF\r\n|.{4}(TFL3|ET\d\d)|PK\x03\x04.{26}metadata\.json"
    rb"|\x80[\x02-\x05].*(_reconstruct|_frombuffer|_rebuild_tensor|NumpyArrayWrapper)",
    re.DOTALL,
)
_SMALL_PICKLE = lazy_regex(rb"\x80[\x02-\x05].*\.", re.DOTALL)
_OTHER_ARRAYS = lazy_regex(
    r"rng|random|result|metric|history|pred|eval|data|cache|stats|batch|sample", re.IGNORECASE
)
_NOT_TEXT = lazy_regex(rb"(?!\xff\xfe|\xfe\xff).*[\x00-\x06\x0e-\x1a\x1c-\x1f]", re.DOTALL)
# Pictures, films and sound; documents and programs; tables and databases; W&B's log.
_NO_WEIGHTS = lazy_regex(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|II\*\0|MM\0\*|.{4}ftyp|\x1aE\xdf\xa3|OggS|fLaC|ID3"
    rb"|%PDF|\x7fELF|..\r\n[\0-\3]\0\0\0|PAR1|ARROW1|SQLite format|:W&B",
    re.DOTALL,
)
_DOCUMENT = lazy_regex(r".*\.(xlsx|docx|pptx|od[stp]|prof|pstats|nsys-rep|log\.\d+)", re.IGNORECASE)
_HEAD_BYTES = 2048
_EXPORT_FOLDER = lazy_regex(
    rf"({_EXPORTS}|openvino|coreml|tensorrt|executorch|exports?|original)(/.*)?", re.IGNORECASE
)
_SAME_MODEL = lazy_regex(
    rf".*\.({_EXPORTS})|((tf|rust|openvino|ggml|pytorch)[_-])?model\..*", re.IGNORECASE
)


def has_unread_name(name: str) -> bool:
    return _NAMES.fullmatch(name) is not None and not _LOG.fullmatch(name)


def why_unread(file: Location) -> str | None:
    """None for a file that is known to hold no weights."""
    head, name = file.head(_HEAD_BYTES) if file.is_file() else b"", file.name
    if _STARTS.match(head) and not _OTHER_ARRAYS.search(name):
        return UNREAD
    if _SMALL_PICKLE.fullmatch(head) and len(head) < _HEAD_BYTES:
        return None
    if has_unread_name(name):
        return UNREAD
    if name in LISTED_WEIGHTS or head.startswith(LFS_POINTER):
        return OPAQUE
    is_known = _NO_WEIGHTS.match(head) or _LOG.fullmatch(name) or _DOCUMENT.fullmatch(name)
    return OPAQUE if _NOT_TEXT.match(head) and not is_known else None


def is_export(path: str, folders: Collection[str]) -> bool:
    """Whether the file is, by its name, the weights of one of those folders in another form."""
    for folder in folders:
        if not folder or path.startswith(f"{folder}/"):
            inside, _, name = path.removeprefix(folder).lstrip("/").rpartition("/")
            if _EXPORT_FOLDER.fullmatch(inside) if inside else _SAME_MODEL.fullmatch(name):
                return True
    return False
