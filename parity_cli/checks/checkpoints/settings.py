"""The settings that a framework saves in its checkpoints, judged by the rules for configs."""

import re
from dataclasses import replace

from msgspec import structs

from parity_cli.checks.configs.check import compare_configs
from parity_cli.checks.configs.harmless import Settled
from parity_cli.checks.configs.values import differing
from parity_cli.checks.job import Job
from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.files import with_findings
from parity_cli.checks.tensors.states import layouts_differ
from parity_cli.model.configs import Config
from parity_cli.model.report import CheckResult, NotChecked
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some
from parity_cli.readers.configs.flatten import flatten

# How tensors are cut, moved and saved. Quantised communication changes the mathematics.
_LAYOUT = re.compile(
    r"ds_config\.(zero_optimization(?!\.\w*(quantized|loco|zenflow))|checkpoint|aio)(\..*)?"
    r"|args\.(padded_vocab_size|make_vocab_size_divisible_by|\w*ckpt_(?!step)\w+|use_dist_ckpt\w*"
    r"|async_save|overlap_\w+|align_\w+|tp_comm_\w+|ddp_(bucket|num_buckets|pad)\w*"
    r"|\w+_pipeline_num_layers|pipeline_model_parallel_layout|num_virtual_stages_\w+"
    r"|(non_)?persistent_\w+|distributed_(backend|timeout\w*))(\W.*)?"
)


def with_settings_judged(result: CheckResult, sets: SetPair, job: Job) -> CheckResult:
    ours, theirs = _config(sets.baseline), _config(sets.candidate)
    if not (ours.values and theirs.values):
        keys = [*sets.baseline.state.settings, *sets.candidate.state.settings]
        lone = NotChecked(some(keys), "settings that only one side saved")
        return structs.replace(result, not_checked=[*result.not_checked, lone])
    strict = job.options.topology == "same"
    noted = [] if strict else list(filter(_LAYOUT.fullmatch, differing(ours, theirs)))
    for config in (ours, theirs):
        for key in noted:
            config.values.pop(key, None)
    # The policy's invariants are about the config files.
    configs = structs.replace(job.terms.policy.configs, invariants=())
    policy = structs.replace(job.terms.policy, configs=configs)
    terms = replace(job.terms, policy=policy, topology="same" if strict else "cross")
    moved = layouts_differ(sets.baseline.state, sets.candidate.state, job.options)
    judged = compare_configs({"": (ours, theirs)}, terms, (), Settled(weights=True, training=moved))
    noted += [item.path for item in judged.differences if item.verdict is None]
    notes = [f"settings that differ, and may: {some(noted, 12)}"] if noted else []
    if judged.findings:
        result = with_findings(result, judged.findings)
    not_checked = [*result.not_checked, *judged.not_checked]
    return structs.replace(result, notes=[*result.notes, *notes], not_checked=not_checked)


def _config(content: TensorSet) -> Config:
    values = flatten(content.state.settings, content.label)
    return Config(label=content.label, format=content.format, values=values)
