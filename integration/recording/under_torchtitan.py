"""`python -m integration.recording.under_torchtitan DIR`"""

import dataclasses
import importlib.util
import sys
import zlib
from types import SimpleNamespace
from unittest import mock

import functorch.compile  # noqa: F401  (these three must not see the stand-in for Triton)
import torch
import torch._inductor.compile_fx
import torch.distributed as dist
import torch.nn.attention.flex_attention
from torch.distributed.tensor import DTensor, distribute_tensor

from integration.recording.launch import FAULTY_STEP, STEPS, launch
from parity_cli.capture import Recorder

TARGET = "layers.1.feed_forward.w1.weight"
SAMPLES, LENGTH, VOCABULARY = 4, 12, 64
# world size -> name -> tensor-parallel size, and whether a fault is planted
SCENARIOS = {1: {"one": (1, False)}, 4: {"fsdp_tp": (2, False), "fsdp_tp_fault": (2, True)}}


def import_for_the_cpu():
    """The package reads the device and imports Triton at once, and its data sets are not used."""
    spec = importlib.util.find_spec("torchtitan")
    sys.modules["torchtitan"] = package = importlib.util.module_from_spec(spec)
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", mock.MagicMock()
    utils.device_module.get_device_name.return_value = "cpu"
    utils.device_module.get_device_properties.return_value = SimpleNamespace(total_memory=2**34)
    utils.device_module.memory_stats.return_value = {}
    utils.device_module.current_device.return_value = 0
    absent = ("triton", "triton.language", "torchtitan.hf_datasets.text_datasets")
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    spec.loader.exec_module(package)
    importlib.import_module("torchtitan.models.llama3")
    for name in absent[:2]:
        del sys.modules[name]


def batches(dp_world_size, dp_rank, **_):
    for step in range(STEPS):
        generator = torch.Generator().manual_seed(step)
        text = torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1), generator=generator)
        text = text.chunk(dp_world_size)[dp_rank]
        yield {"input": text[:, :-1].contiguous()}, text[:, 1:].contiguous()


def register_small_llama():
    from torchtitan.protocols import train_spec

    llama = train_spec.get_train_spec("llama3")
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 16}
    shape = dataclasses.replace(llama.model_args["debugmodel"], vocab_size=VOCABULARY, **sizes)
    builders = {"build_dataloader_fn": batches, "build_tokenizer_fn": None}
    small = dataclasses.replace(llama, model_args={"small": shape}, **builders)
    train_spec.register_train_spec("small", small)


def make_trainer(path, tp):
    from torchtitan.config import ConfigManager
    from torchtitan.train import Trainer

    options = f"""--model.name small --model.flavor small --model.hf_assets_path .
        --training.steps {STEPS} --training.seq_len {LENGTH} --debug.seed 0
        --training.local_batch_size {SAMPLES * tp // dist.get_world_size()}
        --training.mixed_precision_param float32 --optimizer.implementation for-loop
        --optimizer.eps 1e-6 --lr_scheduler.warmup_steps 1 --activation_checkpoint.mode none
        --parallelism.tensor_parallel_degree {tp}"""
    arguments = [*options.split(), "--job.dump_folder", str(path)]
    trainer = Trainer(ConfigManager().parse_args(arguments))
    [model] = trainer.model_parts
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    with torch.no_grad():  # its own random weights depend on the layout
        for name, tensor in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            whole = 0.1 * torch.randn(tensor.shape, generator=generator) + ("norm" in name)
            if isinstance(tensor, DTensor):
                whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements)
            tensor.copy_(whole)
    return trainer, model


def train(path, tp, fault):
    from torchtitan.train import dist_utils

    trainer, model = make_trainer(path.with_suffix(".dump"), tp)
    dims, losses = trainer.parallel_dims, []
    data = dims.get_mesh("batch") if dims.dp_enabled else None
    rec = Recorder(path, model, trainer.optimizers.optimizers, data_group=data, reduce="sum")
    forward_and_backward, step = trainer.forward_backward_step, trainer.train_step
    clip = dist_utils.clip_grad_norm_

    def recorded_pass(**given):
        rec.batch((given["input_dict"]["input"], given["labels"]))
        losses.append(forward_and_backward(**given))
        return losses[-1]

    def recorded_clip(*args, **kwargs):
        if fault and trainer.step == FAULTY_STEP:
            model.get_parameter(TARGET).grad.mul_(2)
        rec.before_clip()
        return clip(*args, **kwargs)

    def recorded_step(data_iterator):
        step(data_iterator)
        rec.step(loss=losses.pop())

    trainer.forward_backward_step, trainer.train_step = recorded_pass, recorded_step
    with rec, mock.patch.object(dist_utils, "clip_grad_norm_", recorded_clip):
        trainer.train()


def main(folder):
    for name, scenario in SCENARIOS[dist.get_world_size()].items():
        train(folder / name, *scenario)


if __name__ == "__main__":
    import_for_the_cpu()
    register_small_llama()
    importlib.import_module("torchtitan.train")
    launch(main, *SCENARIOS)
