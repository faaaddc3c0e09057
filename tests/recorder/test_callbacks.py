"""The callbacks, under the real trainers."""

from functools import partial

import pytest
import torch

import parity_cli
from examples.gpt import global_batch, loss_of, make_model
from tests.recorder.runs import FP32, SETTINGS, STEPS, assert_passes, first_place, metrics, rows

SAMPLES = [
    dict(zip(batch, sample, strict=True))
    for batch in (global_batch(SETTINGS, step) for step in range(1, STEPS + 1))
    for sample in zip(*batch.values(), strict=True)
]


def train_hugging_face(
    folder, *, accumulation=1, recorded=True, resume=None, adapt=None, **arguments
):
    import transformers

    from parity_cli.capture.huggingface import RecorderCallback

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=SETTINGS.vocabulary,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    trainer = transformers.Trainer(
        model if adapt is None else adapt(model),
        transformers.TrainingArguments(
            folder / "output",
            per_device_train_batch_size=SETTINGS.batch_size // accumulation,
            gradient_accumulation_steps=accumulation,
            num_train_epochs=1,
            learning_rate=1e-3,
            adam_epsilon=1e-6,
            max_grad_norm=0.1,
            logging_steps=1,
            save_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            **arguments,
        ),
        train_dataset=[{"input_ids": s["inputs"], "labels": s["inputs"]} for s in SAMPLES],
    )
    if recorded:
        trainer.add_callback(RecorderCallback(trainer, folder / "run"))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.fixture(scope="module")
def hugging_face(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hugging_face")
    train_hugging_face(folder)
    return folder


def test_hugging_face_records_what_an_unrecorded_trainer_logs(hugging_face, tmp_path):
    logged = train_hugging_face(tmp_path, recorded=False).state.log_history[:STEPS]

    for row, log in zip(metrics(hugging_face / "run"), logged, strict=True):
        assert (row["step"], row["loss"], row["lr"]) == (
            log["step"],
            log["loss"],
            log["learning_rate"],
        )
        assert row["grad_norm_pre_clip"] == pytest.approx(log["grad_norm"])
        assert row["grad_norm_post_clip"] == pytest.approx(0.1, rel=1e-4)


def test_hugging_face_accumulation_and_checkpointing_pass(hugging_face, tmp_path):
    train_hugging_face(tmp_path, accumulation=3, gradient_checkpointing=True)

    check = assert_passes(hugging_face / "run", tmp_path / "run", policy=FP32)

    assert "model.layers.0.mlp" in {row.name for row in check.tensors}


def test_hugging_face_resumes_at_the_checkpoints_step(hugging_face, tmp_path):
    train_hugging_face(tmp_path, resume=hugging_face / "output/checkpoint-2")

    assert [row["step"] for row in metrics(tmp_path / "run")] == [3]
    assert_passes(hugging_face / "run", tmp_path / "run", resume=True)


def test_hugging_face_records_the_adapters_settings(tmp_path):
    import peft

    for alpha in (8, 16):
        settings = peft.LoraConfig(r=2, lora_alpha=alpha, task_type="CAUSAL_LM")
        adapt = partial(peft.get_peft_model, peft_config=settings)
        train_hugging_face(tmp_path / str(alpha), adapt=adapt, max_steps=1)

    report = parity_cli.compare_configs(tmp_path / "8/run", tmp_path / "16/run")

    assert [finding.name for finding in report.findings] == ["peft.default.lora_alpha"]


def train_lightning(path, *, accumulation=1, weight_decay=0.01, fail_at=None, fused=None):
    import lightning

    from parity_cli.capture.lightning import RecorderCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt = make_model(SETTINGS)

        def training_step(self, batch, index):
            if index == fail_at:
                raise RuntimeError("out of memory")
            return loss_of(self.gpt(batch["inputs"]), batch["targets"])

        def configure_optimizers(self):
            return torch.optim.AdamW(
                self.parameters(), 1e-3, eps=1e-6, weight_decay=weight_decay, fused=fused
            )

    scaled = fused is not None  # and Lightning will not clip for a fused optimizer
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    lightning.Trainer(
        plugins=lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        if scaled
        else None,
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=None if scaled else SETTINGS.max_grad_norm,
        callbacks=[RecorderCallback(path)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(SAMPLES, SETTINGS.batch_size // accumulation))


@pytest.fixture(scope="module")
def lightning_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("lightning")
    train_lightning(path)
    return path


def test_lightning_records_what_the_plain_loop_does(baseline, lightning_run):
    assert parity_cli.compare_curves(baseline, lightning_run).verdict == "PASS"
    for stage in ("main_grad_before_clip", "main_grad_after_clip", "update"):
        plain = [row["checksum"] for row in rows(baseline, stage=stage)]
        assert [row["checksum"] for row in rows(lightning_run, stage=stage)] == plain


def test_lightning_accumulation_passes_and_a_fault_fails(lightning_run, tmp_path):
    train_lightning(tmp_path / "accumulated", accumulation=2)
    train_lightning(tmp_path / "no_decay", accumulation=2, weight_decay=0.0)

    assert_passes(lightning_run, tmp_path / "accumulated", policy=FP32)
    report = parity_cli.compare(lightning_run, tmp_path / "no_decay", policy=FP32)
    assert first_place(report.check("probes"))[:2] == (1, "optimizer")


def test_lightning_takes_the_loss_scale_out_for_a_fused_optimizer(tmp_path):
    for fused in (False, True):
        train_lightning(tmp_path / str(fused), fused=fused)

    plain, fused = (
        [row["checksum"] for row in rows(tmp_path / side, step=1, stage="main_grad_before_clip")]
        for side in ("False", "True")
    )
    assert plain == fused != []
    norms = [metrics(tmp_path / side)[0]["grad_norm_pre_clip"] for side in ("False", "True")]
    assert norms[0] == norms[1]


def test_lightning_marks_a_run_that_raised(tmp_path):
    with pytest.raises(RuntimeError, match="out of memory"):
        train_lightning(tmp_path, fail_at=2)

    assert "ended in an error" in parity_cli.compare(tmp_path, tmp_path).findings[0].message
