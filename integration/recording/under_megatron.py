"""`python -m integration.recording.under_megatron DIR`"""

import contextlib
import os
import zlib

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch.nn import functional

from integration.recording.launch import FAULTY_STEP, STEPS, launch, note_refusal
from parity_cli.capture import Recorder

TARGET = "decoder.layers.1.mlp.linear_fc1.weight"
VOCABULARY, LENGTH, WIDTH, SAMPLES, CLIP = 32, 10, 24, 6, 0.5
ADAM = {"lr": 1e-3, "weight_decay": 0.0}

# world size -> name -> options of `train`
SCENARIOS = {
    1: {
        "one": {"own": False},
        "one_control": {"own": False, "control": 1},
        "one_tied": {"own": False, "tied": True},
        "one_bf16": {"distributed": False, "bf16": True},
    },
    2: {
        "tp": {"tp": 2, "own": False},
        "tp_fault": {"tp": 2, "own": False, "fault": True},
        "dp": {},
        "dp_fault": {"fault": True},
        "dp_whole": {"distributed": False},
        "dp_late_gather": {"late": True},
        "dp_bf16": {"bf16": True},
        "pp": {"pp": 2},
        "pp_fault": {"pp": 2, "fault": True},
        "pp_tied": {"pp": 2, "tied": True},
    },
    4: {
        "tp_dp": {"tp": 2},
        "tp_dp_fault": {"tp": 2, "fault": True},
        "tp_dp_control": {"tp": 2, "control": 1},
    },
}


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        is_type = function is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if is_type else result


def without_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_, **__: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.Tensor.cuda = lambda self, *_, **__: self
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_, **__: contextlib.nullcontext()
    return CudaIsCpu()


def make_model(tp, pp, tied, bf16, **settings):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        ffn_hidden_size=28,
        num_attention_heads=4,
        num_query_groups=2,
        gated_linear_unit=True,
        activation_func=functional.silu,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=bf16,
        **settings,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        parallel_output=False,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=tied,
    )
    return config, model


def whole_models_names(model):
    first = f"layers.{parallel_state.get_pipeline_model_parallel_rank()}."
    for name, tensor in model.named_parameters():
        shared = getattr(tensor, "shared", False)
        yield (
            "embedding.word_embeddings.weight" if shared else name.replace("layers.0.", first),
            tensor,
        )


def set_weights(model, tp):
    """The same in every layout. With SwiGLU, a rank has its gate rows and then its up rows."""
    rank = parallel_state.get_tensor_model_parallel_rank()
    for name, tensor in whole_models_names(model):
        shape, axis = list(tensor.shape), getattr(tensor, "partition_dim", -1)
        if axis >= 0:
            shape[axis] *= tp
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        whole = 0.2 * torch.randn(shape, generator=generator)
        if axis >= 0:
            halves = whole.chunk(2 if "linear_fc1" in name else 1)
            whole = torch.cat([half.chunk(tp, axis)[rank] for half in halves])
        tensor.data.copy_(whole)


def forward_and_backward(wrapped, model, inputs, targets):
    """One micro-batch, through at most two stages."""
    hidden = torch.empty(LENGTH, len(inputs), WIDTH, requires_grad=True)
    if not model.pre_process:
        dist.recv(hidden.data, 0)
        model.set_input_tensor(hidden)
    mask = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    output = wrapped(inputs, torch.arange(LENGTH).expand_as(inputs), mask)
    if not model.post_process:
        dist.send(output.detach().contiguous(), 1)
        dist.recv(hidden.data, 1)
        output.backward(hidden.data)
        return None
    loss = functional.cross_entropy(output.flatten(0, 1), targets.flatten())
    loss.backward()
    if not model.pre_process:
        dist.send(hidden.grad.contiguous(), 0)
    return loss


def train(
    path,
    *,
    tp=1,
    pp=1,
    own=True,
    distributed=True,
    late=False,
    tied=False,
    bf16=False,
    fault=False,
    **options,
):
    """`own` uses Megatron's DDP and optimizer, and else torch's."""
    config, model = make_model(tp, pp, tied, bf16)
    set_weights(model, tp)
    step, wrapped = 0, Float16Module(config, model) if bf16 else model
    if fault and (target := dict(whole_models_names(model)).get(TARGET)) is not None:
        target.register_hook(lambda gradient: gradient * (2 if step == FAULTY_STEP else 1))
    if own:
        both = {"use_distributed_optimizer": distributed, "overlap_param_gather": late}
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **both)
        wrapped = DistributedDataParallel(config, ddp, wrapped)
        settings = OptimizerConfig(**ADAM, adam_eps=1e-4, clip_grad=CLIP, bf16=bf16, **both)
        optimizer = get_megatron_optimizer(settings, [wrapped])
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM, eps=1e-4)
    data = parallel_state.get_data_parallel_group()
    with Recorder(path, wrapped, optimizer, **options) as rec:
        for step in range(1, STEPS + 1):
            generator = torch.Generator().manual_seed(step)
            text = torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1), generator=generator)
            text = text.chunk(data.size())[data.rank()]
            rec.batch(batch := (text[:, :-1], text[:, 1:]))
            loss = forward_and_backward(wrapped, model, *batch)
            if own:
                finalize_model_grads([wrapped])
            else:
                rec.before_clip()
                clip(model)
            optimizer.step()
            rec.step(loss=loss)
            optimizer.zero_grad()
            if own:
                wrapped.zero_grad_buffer()


def clip(model):
    group = parallel_state.get_tensor_model_parallel_group()
    counted = filter(tensor_parallel.param_is_not_tensor_parallel_duplicate, model.parameters())
    squares = sum(tensor.grad.square().sum() for tensor in counted)
    dist.all_reduce(squares, group=group)
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, squares.sqrt())


def with_an_inner_optimizer(path):
    config, model = make_model(1, 1, False, False)
    both = {"use_distributed_optimizer": True}
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(**both), model)
    Recorder(
        path, wrapped, get_megatron_optimizer(OptimizerConfig(**ADAM, **both), [wrapped]).optimizer
    )


def main(folder):
    with without_cuda():
        for name, options in SCENARIOS[dist.get_world_size()].items():
            train(folder / name, **options)
        if dist.get_world_size() == 2:
            note_refusal(folder / "inner", lambda: with_an_inner_optimizer(folder / "inner"))


if __name__ == "__main__":
    launch(main, *SCENARIOS)
