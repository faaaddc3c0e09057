"""TensorBoard events and W&B run files."""

import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity_cli.model.errors import EvidenceError
from parity_cli.readers import text
from parity_cli.readers.curves import event_records
from tests.formats.encoding import event, history, simple, sized, tensor, varint, wandb_file
from tests.formats.reading import FORMATS, curve, points, read, resolution, write

WANDB = (FORMATS / "same/run.wandb").read_bytes()
(EVENTS,) = (file.read_bytes() for file in (FORMATS / "same/tensorboard").iterdir())


def losses(by_step):
    return b"".join(event(step, simple("loss", value)) for step, value in by_step.items())


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "b", "ab", "é", "long/" * 30]),
            st.sampled_from([0, 1, 127, 128, 20_000, 2**40, -1]),
            st.floats(width=32, allow_nan=False),
        ),
        min_size=1,
    )
)
def test_every_point_is_read_and_the_last_of_a_step_counts(written):
    expected = {}
    for tag, step, value in written:
        expected.setdefault(tag, {})[step] = value

    found = read(b"".join(event(step, simple(tag, value)) for tag, step, value in written))

    assert {tag: points(found, tag) for tag in found.curves} == expected
    assert sum(len(c.steps) + c.repeated for c in found.curves.values()) == len(written)


def test_no_point_is_lost_between_blocks_or_to_thinning(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 50_001)
    monkeypatch.setattr(event_records, "_BLOCK_BYTES", 1)
    written = {step: step / 4 for step in range(12_000)}
    picture = event(1, sized(1, b"image") + sized(4, bytes(200_000)))

    assert points(read(losses(written) + picture + losses({12_000: 1}))) == {**written, 12_000: 1}


@pytest.mark.parametrize(
    ("value", "expected", "kind"),
    [
        (tensor(1, sized(4, struct.pack("<f", 2.5))), 2.5, "float32"),
        (tensor(1, sized(5, struct.pack("<f", 2.5)), sized(2, b"\x08\x01")), 2.5, "float32"),
        (tensor(2, sized(6, struct.pack("<d", 0.1))), 0.1, "exact"),
        (tensor(9, sized(10, varint(-7))), -7, "exact"),
        (tensor(14, sized(13, varint(0x4020))), 2.5, "exact"),
        (tensor(19, sized(4, struct.pack("<e", 2.5))), 2.5, "exact"),
    ],
)
def test_scalar_tensors_of_each_type(value, expected, kind):
    found = read(event(1, value) + event(2, value))

    assert (points(found), resolution(found)[0]) == ({1: expected, 2: expected}, kind)


def test_one_event_may_hold_several_scalars_beside_other_tensors():
    vector = tensor(1, sized(4, struct.pack("<2f", 1, 2)), sized(2, b"\x08\x02"))
    found = read(event(3, simple("lr", 0.5), vector, simple("grad-norm", math.inf)))

    assert {key: points(found, key) for key in found.curves} == {
        "lr": {3: 0.5},
        "grad-norm": {3: math.inf},
    }


def test_the_later_file_of_a_restart_wins(tmp_path):
    files = {"events.out.tfevents.99.a": {1: 3, 2: 2, 3: 1}, "events.out.tfevents.100.a": {2: 5}}
    found = read(write(tmp_path, {name: losses(values) for name, values in files.items()}))

    assert (points(found), curve(found).repeated) == ({1: 3, 2: 5, 3: 1}, 1)


def test_keras_validation_curves_are_never_the_loss(tmp_path):
    for folder, value in (("train", 1), ("validation", 2)):
        write(tmp_path, {f"{folder}/events.out.tfevents.1": event(0, simple("epoch_loss", value))})

    assert points(read(tmp_path)) == {0: 1}
    assert "loss" not in read(tmp_path / "validation").roles


def test_a_bad_checksum_costs_one_record_and_is_placed():
    first, second, third = (losses({step: step}) for step in (1, 2, 3))
    found = read(first + second[:-5] + b"\x41" + second[-4:] + third)

    assert points(found) == {1: 1, 3: 3}
    assert [problem.problem for problem in found.problems] == [
        f"the record at byte {len(first)} fails its checksum"
    ]


@pytest.mark.parametrize("content", [EVENTS, WANDB], ids=["events", "wandb"])
@given(data=st.data())
def test_no_changed_bit_goes_unnoticed(content, data):
    damaged = bytearray(content)
    damaged[data.draw(st.integers(0, min(len(content), 30_000) - 1))] ^= 0x10

    try:
        assert read(bytes(damaged)).problems
    except EvidenceError as error:
        assert error.next_step


def test_wandb_steps_are_the_optimizers_and_not_the_count_of_log_calls():
    found = read(WANDB)

    assert (curve(found).step_key, list(points(found))[-1]) == ("trainer/global_step", 24)
    assert points(found, "parts.first") == {2: 0.5}  # from a record that spans two blocks
    assert math.isnan(points(found, "odd")[2])


@pytest.mark.parametrize(
    ("value", "expected"),
    [(sized(16, b"2.5"), 2.5), (b"\x31" + struct.pack("<d", 2.5), 2.5), (b"\x28\x05", -3)],
    ids=["json", "number", "integer"],
)
def test_each_way_that_wandb_stores_a_value(value, expected):
    found = read(wandb_file(history(0, loss=value), history(1, loss=value)))

    assert points(found) == {0: expected, 1: expected}


def test_a_wandb_file_that_ends_between_fragments_is_cut_short():
    found = read(WANDB[:32_768])

    assert list(points(found)) == [1, 2]
    assert "cut short" in found.problems[0].problem


def test_a_newer_wandb_version_is_refused():
    with pytest.raises(EvidenceError, match="version 1"):
        read(WANDB[:6] + b"\x01" + WANDB[7:])
