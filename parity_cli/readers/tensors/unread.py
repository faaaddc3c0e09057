"""Files that hold weights in a format that parity does not read."""

import re
from collections.abc import Collection

from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location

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
_OTHER_ARRAYS = lazy_regex(
    r"rng|random|result|metric|history|pred|eval|data|cache|stats|batch|sample", re.IGNORECASE
)
_HEAD_BYTES = 2048
_EXPORT_FOLDER = lazy_regex(
    rf"({_EXPORTS}|openvino|coreml|tensorrt|executorch|exports?|original)(/.*)?", re.IGNORECASE
)
_SAME_MODEL = lazy_regex(
    rf".*\.({_EXPORTS})|((tf|rust|openvino|ggml|pytorch)[_-])?model\..*", re.IGNORECASE
)


def has_unread_name(name: str) -> bool:
    return _NAMES.fullmatch(name) is not None and not _LOG.fullmatch(name)


def holds_unread_weights(file: Location) -> bool:
    head = file.head(_HEAD_BYTES) if file.is_file() else b""
    if _STARTS.match(head) and not _OTHER_ARRAYS.search(file.name):
        return True
    is_small_pickle = head.startswith(b"\x80") and len(head) < _HEAD_BYTES
    return has_unread_name(file.name) and not is_small_pickle


def is_export(path: str, folders: Collection[str]) -> bool:
    """Whether the file is, by its name, the weights of one of those folders in another form."""
    for folder in folders:
        if not folder or path.startswith(f"{folder}/"):
            inside, _, name = path.removeprefix(folder).lstrip("/").rpartition("/")
            if _EXPORT_FOLDER.fullmatch(inside) if inside else _SAME_MODEL.fullmatch(name):
                return True
    return False
