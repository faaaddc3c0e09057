"""Telling a baseline's tensor files from those of a rerun, whose norms are all but equal."""

from hashlib import sha256

from parity_cli.model.examined import Examined
from parity_cli.model.tensors import TensorSet

WEIGHTS = "weights"
_TENSORS = 16
_BYTES = 4096


def baseline_fingerprints(evidence: Examined | None) -> dict[str, str]:
    files = evidence.baseline_files() if evidence else {}
    return {file or WEIGHTS: _fingerprint(content) for file, content in files.items()}


def _fingerprint(content: TensorSet) -> str:
    """A digest of the first bytes of a few tensors, so that it costs nothing on a huge file."""
    digest = sha256()
    largest = sorted(content.tensors, key=lambda name: (-content.tensors[name].elements, name))
    for name in largest[:: len(largest) // _TENSORS + 1]:
        for piece in sorted(content.tensors[name].pieces, key=lambda piece: piece.corner)[:1]:
            digest.update(piece.source.read(piece.offset, min(piece.length, _BYTES)))
    return digest.hexdigest()[:16]
