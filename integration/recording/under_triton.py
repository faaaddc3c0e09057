"""Checks of the Triton kernels, which need a process of their own.

Triton changes what torch and the frameworks import, so it is kept in a folder apart, and it reads
TRITON_INTERPRET as it is imported. `test_device.py` runs pytest on this file.
"""

import math
import os
import warnings

import numpy as np
import pytest
import torch

import parity_cli
from examples.gpt import Settings, make_model
from examples.layouts import Layout
from examples.train import flip_a_sign, train
from parity_cli.capture.recorder.device import fused, kernels, transfer, trust
from parity_cli.capture.recorder.device.reading import Reading
from parity_cli.capture.recorder.measure import start_norms, start_survey
from parity_cli.numerics.survey import survey
from tests.recorder.runs import first_place, metrics, probes, rows
from tests.recorder.test_survey import assert_same

TINY = Settings(vocabulary=11, context=4, width=20, head_width=10, layers=2, batch_size=2)
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
pytestmark = pytest.mark.filterwarnings("error:parity's Triton", "ignore::RuntimeWarning")


@pytest.fixture
def accelerator(monkeypatch):
    """Calling it makes the CPU pass for one. It returns the list of downloads."""
    assert os.environ["TRITON_INTERPRET"] == "1"
    monkeypatch.setattr(trust, "_failed", set())

    def pretend():
        downloads, download = [], transfer.download
        monkeypatch.setattr(transfer, "on_accelerator", lambda tensor: True)
        monkeypatch.setattr(transfer, "download", lambda t: downloads.append(t) or download(t))
        return downloads

    return pretend


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_fused_is_right(reading, starts):
    assert fused.can_survey(reading)
    expected = survey(reading.computed().double().numpy(), np.array(starts))
    assert_same(fused.start_survey(reading, np.array(starts), checksum=True)(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_of_every_kind(dtype):
    for special in (-0.0, math.inf, -math.nan, torch.finfo(dtype).tiny / 2):
        values = normal(3, 301, dtype=dtype)
        values[1, 5] = special
        assert_fused_is_right(Reading(values), [3, 2**40 + 255, 2**61])


@pytest.mark.parametrize("dtype", DTYPES)
def test_updates_and_scaled_gradients_are_rounded_as_torch_rounds_them(dtype):
    values = normal(700, dtype=dtype)

    assert_fused_is_right(Reading(values, minus=normal(701, dtype=dtype)[1:] / 1000), [0])
    assert_fused_is_right(Reading(values, scale=torch.tensor(3.0)), [0])
    assert_fused_is_right(Reading(values, scale=65536.0), [0])


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, 1),
        lambda t: t.permute(2, 0, 3, 1),
        lambda t: t[:, 1:, ::2],
        lambda t: t[0, 0, 0, 0].expand(6, 100),
        lambda t: t[:1, :1, :1, :1],
    ],
)
def test_strided_tensors_are_read_where_they_are(view):
    values = view(normal(4, 5, 6, 7))

    assert_fused_is_right(Reading(values), [2**32 * row for row in range(len(values))])


def test_many_programs_with_many_tiles_add_up(monkeypatch):
    monkeypatch.setattr(fused, "LEAST_TILES", 1)
    monkeypatch.setattr(fused, "PROGRAMS", 32)

    assert_fused_is_right(Reading(1 + normal(40_001).abs()), [77])


def test_norms_of_many_tensors_take_one_launch_for_each_dtype(accelerator, monkeypatch):
    tensors = [normal(9001), normal(0), normal(3, 5).t(), normal(40, 4)[:, 0], normal(7).bfloat16()]
    expected = start_norms(tensors, 4.0)()
    monkeypatch.setattr(fused, "STRETCH", 4096)
    accelerator()

    assert start_norms(tensors, 4.0)() == pytest.approx(expected, rel=1e-14)


def test_a_recording_equals_the_cpus_and_leaves_in_one_copy_a_step(accelerator, tmp_path):
    def record(name, **options):
        names = ["blocks.1.up", "blocks.1.up.*", "blocks.1.attention.out.weight"]
        train(tmp_path / name, Layout(make_model(TINY)), TINY, steps=2, names=names, **options)
        return tmp_path / name

    cpu, downloads = record("cpu"), accelerator()
    faulty = record("faulty", after_backward=flip_a_sign)  # the kernels check themselves here
    downloads.clear()
    device = record("device")

    assert len(downloads) == 2
    assert probes(cpu, device).verdict == "PASS"
    for field in ("checksum", "diagonal", "values"):
        assert [row.get(field) for row in rows(device)] == [row.get(field) for row in rows(cpu)]
    for ours, theirs in zip(metrics(cpu), metrics(device), strict=True):
        assert theirs["grad_norm_pre_clip"] == pytest.approx(ours["grad_norm_pre_clip"], rel=1e-14)
    assert first_place(probes(cpu, faulty)) == (2, "backward", "blocks.1.up.weight")
    assert parity_cli.compare(device, record("again")).verdict == "PASS"


@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_a_kernel_that_fails_its_check_gives_way_with_one_warning(accelerator, monkeypatch, fault):
    values, starts = normal(500), np.array([9])
    expected = start_survey(values, starts)()
    monkeypatch.setattr(trust, "_passed", set())
    if fault == "wrong":
        monkeypatch.setattr(fused, "_signs", lambda device: torch.ones(1 << 14, dtype=torch.int8))
    else:
        monkeypatch.delattr(kernels, "scan")
    accelerator()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(start_survey(values, starts)(), expected)

    [message] = [str(found.message) for found in caught if "gives way" in str(found.message)]
    assert ("its sketch is wrong" if fault == "wrong" else "AttributeError") in message
