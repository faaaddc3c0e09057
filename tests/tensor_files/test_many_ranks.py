"""Chunks that are framed alike are parsed once, with the results of parsing each."""

import pytest

from benchmarks.ranks import save, weights
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import dcp, read_tensors


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "saved", weights(1, 6), 3)


def described(folder):
    content = read_tensors(locate(folder))
    return content.tensors, [*map(str, (*content.unreadable.values(), *content.problems))]


def test_only_the_first_of_its_kind_is_parsed(folder, monkeypatch):
    parsed, open_zip = [], dcp.open_zip
    monkeypatch.setattr(dcp, "open_zip", lambda *given: parsed.append(1) or open_zip(*given))
    tensors, errors = described(folder)
    assert (len(parsed), len(tensors["layers.0.weight"].pieces), errors) == (1, 3, [])


def test_damage_anywhere_in_a_chunk_is_seen_as_if_it_were_parsed(folder, monkeypatch):
    file, refused = folder / "__2_0.distcp", 0
    whole = file.read_bytes()
    for at in range(0, len(whole), 7):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        quick = described(folder)
        with monkeypatch.context() as patch:
            patch.setattr(dcp, "frame_of", lambda *_: None)
            assert quick == described(folder), at
        refused += bool(quick[1])
    assert refused > 10
