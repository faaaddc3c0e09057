"""What well-known config keys stand for.

A pattern is a glob on the end of a dotted key, in lower case: `logging.*` covers
`trainer.logging.level`, and `save` covers `args.save` but not `autosave`.
"""

import re
from functools import cache, lru_cache

from parity_cli.model.lazy_regex import lazy_regex

KEY_GROUPS = {
    "output path": """
        output_dir output_path output_folder out_dir outdir save save_dir save_path save_folder
        work_dir workdir run_dir exp_dir experiment_dir results_dir default_root_dir dump_folder
        dirpath checkpoint.folder tmp_dir cache_dir hf_cache_dir model_cache_dir data_cache_dir
        dataset_cache_dir datasets_cache_dir triton_cache_dir compile_cache_dir data_cache_path
        output_root save_root output.dir output.path output.folder run.dir experiment.dir
    """,
    "bare output": "output out",
    "bare name": "name experiment exp",
    "checkpoint folder": "checkpoint_dir checkpoints_dir ckpt_dir checkpoint.dir",
    "starting weights": "load _name_or_path",
    "run name": """
        run_name run_id exp_name experiment_name experiment_id job_name job_id project
        project_name entity description notes tags hub_model_id
    """,
    "clock": "timestamp created_at start_time",
    "logging": """
        logging.* logger.* loggers.* wandb.* _wandb.* tensorboard.*
        mlflow.* comet.* profiling.* profiler.* hydra.* exp_manager.* csv_monitor.* logging_*
        wandb wandb_* use_wandb enable_wandb tensorboard_* *_tensorboard mlflow_* trackio_*
        comet_project* comet_workspace comet_experiment*
        log_dir logdir log_file log_path log_level* log_interval log_freq* log_every* log_steps
        log_on_each_node log_throughput log_progress log_params_norm log_num_zeros_in_grad
        *_log_dir *_log_interval timing_log_* save_tb_folder steps_per_print print_freq
        print_every report_to disable_tqdm enable_progress_bar verbose wall_clock_breakdown
    """,
    "saving": """
        save_steps save_interval save_every* save_freq* save_strategy save_total_limit save_top_k
        save_last always_save_checkpoint checkpoint.interval checkpoint.keep_latest_k
        checkpoint.async_mode
    """,
    "process": """
        rank local_rank global_rank node_rank process_index local_process_index master_addr
        master_port hostname pid
    """,
    "credential": """
        *api_key *secret_key *secret_access_key *password hub_token push_to_hub_token hf_token
        access_token auth_token
    """,
    "version": """
        transformers_version _diffusers_version diffusers_version peft_version trl_version
        accelerate_version datasets_version tokenizers_version deepspeed_version torch_version
        pytorch_version lightning_version pytorch_lightning_version jax_version flax_version
        numpy_version python_version cuda_version nccl_version nemo_version megatron_version
        unsloth_version library_version framework_version code_version __version__.*
    """,
    "implementation": """
        gradient_checkpointing gradient_checkpointing_kwargs gradient_checkpointing_kwargs.*
        activation_checkpointing activation_checkpointing_kwargs activation_checkpointing_kwargs.*
        enable_activation_checkpointing activation_checkpoint.*
        recompute_granularity recompute_method recompute_num_layers use_cache
        optimizer.fused optimizer.foreach
    """,
    "optimizer kernel": "optim optimizer optimizer.name optimizer.implementation",
    "revision": "git_commit git_hash git_sha git_branch",
    "input path": "path *_path *_paths *_dir *_folder *_file *_files root *_root",
    "resume": """
        resume resume_from* resume_path resume_dir resume_checkpoint* resume_ckpt* resume_step
        resume_id resume_if_exists resume_ignore_no_checkpoint resume_mode resume_training
        ckpt_path init_from load_step load_path load_dir checkpoint_path
        initial_load_path iteration start_step consumed_*_samples consumed_*_tokens
    """,
    "layout": """
        parallel_layout.* parallelism.* world_size num_processes nproc_per_node num_nodes nnodes
        devices num_devices num_gpus n_gpu _n_gpu gpus_per_node *parallel_size *parallel_degree
        *_parallel_*_degree tensor_parallel pipeline_parallel context_parallel expert_parallel
        data_parallel sequence_parallel tp dp pp cp ep tp_size dp_size pp_size cp_size ep_size
        tp_degree dp_degree pp_degree cp_degree ep_degree dp_shard* dp_replicate* mesh_shape
        num_layers_per_virtual_pipeline_stage use_distributed_optimizer zero_stage
        zero_optimization.stage sharding_strategy trainer.strategy fsdp ddp_backend
        distributed_state.*
    """,
    "micro-batch": """
        micro_batch micro_batch_size per_device_train_batch_size per_device_batch_size
        train_micro_batch_size_per_gpu local_batch_size batch_size_per_gpu batch_size_per_device
        per_gpu_batch_size per_gpu_train_batch_size device_batch_size samples_per_gpu
    """,
    "accumulation": """
        gradient_accumulation_steps gradient_accumulation grad_accum grad_accum_steps
        accumulation accumulation_steps accumulate_grad_batches num_microbatches
        num_micro_batches micro_batches
    """,
    "global batch": "global_batch global_batch_size train_batch_size total_batch_size",
    "batch size": "batch_size batchsize bsz",
    "data-parallel size": "data_parallel_size data_parallel_degree dp_size dp_degree dp",
    "data-parallel axis": "data_parallel_*_degree dp_shard dp_shard_* dp_replicate dp_replicate_*",
    "model-parallel size": """
        tensor_model_parallel_size pipeline_model_parallel_size tensor_parallel_size
        pipeline_parallel_size context_parallel_size sequence_parallel_size model_parallel_size
        tensor_parallel_degree pipeline_parallel_degree context_parallel_degree tensor_parallel
        pipeline_parallel context_parallel tp pp cp tp_size pp_size cp_size tp_degree pp_degree
        cp_degree
    """,
    "processes": "world_size num_processes",
    "devices": "devices num_devices num_gpus n_gpu _n_gpu gpus_per_node nproc_per_node",
    "nodes": "num_nodes nnodes",
    "unordered": "target_modules modules_to_save",
}
# These only word and rank a cause, and have no part in a verdict.
_CAUSE_GROUPS = {
    "context-parallel size": "context_parallel_size context_parallel_degree cp_size cp_degree cp",
    "tensor-parallel size": """
        tensor_model_parallel_size tensor_parallel_size tensor_parallel_degree tp_size tp_degree tp
    """,
    "world size": "world_size num_processes dp_shard_size",
    "sequence length": "*seq_len *seq_length sequence_length max_length block_size",
    "vocabulary": "*vocab_size num_classes num_labels",
    "model setting": """
        *rope* rope_scaling.* rope_parameters.* *rotary* *norm_eps* *norm_epsilon *dropout* *_pdrop
        hidden_act* activation activation_function act_fn hidden_size intermediate_size dim n_embd
        d_model ffn_* head_dim *num_*heads n_head* n_kv_heads *num_*layers n_layer* *_bias bias
        *sliding_window *softcap* *attention_scale *attn_scale* softmax_scale qk_norm normalization
        norm_type tie_* position_embedding_type max_position_embeddings *causal *num_*experts*
        top_k moe_* *aux_loss* z_loss* label_smoothing* loss_aggregation loss_reduction
        ignore_index *dtype precision mixed_precision bf16 fp16 *tf32 init_std initializer_range
        init_method* lora_alpha lora_rank temperature
    """,
    "optimizer setting": """
        lr *_lr lr_* *learning_rate* *weight_decay* betas *beta1 *beta2 adam_* optimizer.eps
        momentum nesterov *warmup* *decay_steps *decay_iters *decay_style scheduler scheduler.*
        lr_scheduler.* optim optimizer optimizer.name optimizer.type fp32_main_params
    """,
    "clipping setting": "max_grad_norm max_norm *grad_clip* clip_grad* gradient_clip*",
    "data setting": """
        *seed shuffle batch_size *seq_len *seq_length max_length block_size dataset dataset_name
        data_path drop_last packing tokenizer tokenizer_name
    """,
}

# Words with other meanings: `lora.rank`, `graph.num_nodes`, `sde.start_time`, `teacher.load`.
_EVERYDAY = lazy_regex(
    r"rank|pid|hostname|project|entity|description|notes|tags|timestamp|start_time|created_at"
    r"|log_freq\w*|log_steps|git_\w+|load|save|dirpath|resume|iteration|start_step|init_from"
    r"|load_path|load_dir|(ckpt|checkpoints?)_(dir|path)|[dtpce]p|world_size|num_nodes"
    r"|(num_)?devices|mesh_shape"
)
# They have their well-known meaning at the top, and in tables about the running of the job.
_ABOUT_THE_JOB = lazy_regex(
    r"(^|_)(train(er|ing)?|run(time)?|job|exp(eriment)?|meta(data)?|general|common|system|misc|io"
    r"|paths?|outputs?|log(ging|gers?|s)?|wandb|mlflow|comet|tensorboard|hydra|profil\w+|git"
    r"|\w*checkpoint(ing|er)?|ckpt|callbacks?|resume|dist(ributed)?|ddp|fsdp|parallel\w*|mesh"
    r"|layout|topology|cluster|slurm|launcher|compute|hardware|resources|fabric|accelerator"
    r"|strategy|megatron|deepspeed)(_|$)"
)
# A bare `name` or `output` is the run's only at the top, or in a table for the run itself.
_THE_RUN = lazy_regex(r"((run|job|exp|experiment|meta|metadata|general|paths?)\.)?\w+")
_INDEX = lazy_regex(r"\[\d+\]")
_WRAPPERS = ("args", "init_args", "kwargs", "config", "cfg", "params", "hparams", "value")
_SETTINGS = ("model setting", "optimizer setting", "clipping setting", "data setting")
# Groups with patterns for whole tables, in which a setting may still lie: `parallelism.seed`.
_OPEN_ENDED = ("logging", "layout")
_OTHER_MODEL = lazy_regex(r"(^|[._])(teacher|pretrained|ref|reference|reward|base|tokenizer)[._]")
# What a group's patterns would otherwise cover.
_EXCEPTIONS = {
    "checkpoint folder": lazy_regex(rf"checkpointer\.|{_OTHER_MODEL.pattern}"),  # torchtune's input
    "starting weights": _OTHER_MODEL,
    "resume": _OTHER_MODEL,
    "logging": lazy_regex(
        r"\.(config|ema|env_set|early_stop\w*)\.|early_stop|comet\.(model|weight)"
    ),
    "credential": lazy_regex("watermark"),
    "layout": lazy_regex("precision|dtype"),
    "implementation": lazy_regex("rng|data|loader"),
    "batch size": lazy_regex("val|test|predict|generat"),
}


# Wider than the group of credentials: hiding a value is harmless, and excusing one is not.
_SECRET_KEY = lazy_regex(
    r"(^|[_.-])(secret|password|passwd|credentials?|(api|access|secret|private)_?key)$"
    r"|(^|\.)token$|(^|[_.-])(access|api|auth|hf|hub|session|bearer|github|wandb)_token$",
    re.IGNORECASE,
)


def _regex(glob: str) -> str:
    name = re.escape(glob.removesuffix(".*")).replace(r"\*", r"[^.]*")
    return name + (r"\..*" if glob.endswith(".*") else "")


@cache
def _pattern(group: str) -> re.Pattern[str]:
    globs = (KEY_GROUPS | _CAUSE_GROUPS)[group]
    return re.compile(rf"(?:^|\.)(?:{'|'.join(map(_regex, globs.split()))})\Z")


@cache
def _vocabulary() -> tuple[set[str], set[str], re.Pattern[str]]:
    """Of all the patterns: the tables, the plain last words, and the last words with a `*`."""
    globs = " ".join((KEY_GROUPS | _CAUSE_GROUPS).values()).split()
    tables = {glob.split(".")[-2] for glob in globs if glob.endswith(".*")}
    words = {glob.rpartition(".")[2] for glob in globs if not glob.endswith(".*")}
    pieces = sorted(max(word.split("*"), key=len) for word in words if "*" in word)
    return tables, words, re.compile("|".join(pieces))


@lru_cache(maxsize=2**16)
def _well_known(key: str) -> str | None:
    """The key as patterns see it. Most keys fit none, which is quick to tell."""
    plain = _INDEX.sub("", key).lower().replace("-", "_")
    tables, words, pieces = _vocabulary()
    *above, word = plain.split(".")
    return plain if word in words or not tables.isdisjoint(above) or pieces.search(word) else None


def is_well_known(key: str) -> bool:
    """False only where it belongs to no group."""
    return _well_known(key) is not None


def belongs(key: str, group: str) -> bool:
    return (plain := _well_known(key)) is not None and _belongs(plain, group)


@lru_cache(maxsize=4096)  # the items of a list repeat their keys
def _belongs(plain: str, group: str) -> bool:
    if group.startswith("bare "):
        own = ".".join(part for part in plain.split(".") if part not in _WRAPPERS)
        return bool(_THE_RUN.fullmatch(own) and _pattern(group).search(plain))
    if _pattern(group).search(plain) is None or (
        group != "input path" and _means_something_else(plain)
    ):
        return False
    if group in _OPEN_ENDED and any(_pattern(other).search(plain) for other in _SETTINGS):
        return False
    return group not in _EXCEPTIONS or _EXCEPTIONS[group].search(plain) is None


def _means_something_else(plain: str) -> bool:
    *tables, word = plain.split(".")
    named = [table for table in tables if table not in _WRAPPERS]
    if not (named and _EVERYDAY.fullmatch(word)):
        return False
    return not (_ABOUT_THE_JOB.search(named[-1]) or _pattern("logging").search(f"{named[0]}.x"))


def is_secret(key: str) -> bool:
    """Whether its value must be kept out of reports and recordings."""
    return _SECRET_KEY.search(key) is not None or belongs(key, "credential")
