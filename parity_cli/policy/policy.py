"""A whole policy file."""

from typing import Literal

from parity_cli.policy.acceptance import Acceptance
from parity_cli.policy.calibration import NoisePolicy
from parity_cli.policy.configs import ConfigPolicy
from parity_cli.policy.curves import CurvePolicy
from parity_cli.policy.names import Rename, Transform
from parity_cli.policy.ops import OpPolicy
from parity_cli.policy.performance import PerformancePolicy
from parity_cli.policy.rules import Rule
from parity_cli.policy.section import Section
from parity_cli.policy.tensors import TensorPolicy

CheckName = Literal[
    "configs", "curves", "probes", "checkpoints", "tensors", "batches", "ops", "performance"
]


class Policy(Section, frozen=True):
    version: Literal[1] = 1
    required: tuple[CheckName, ...] = ()
    ignore: tuple[str, ...] = ()  # globs on the names of curves, probes, tensors and config keys
    acceptance: Acceptance = Acceptance()
    rules: tuple[Rule, ...] = ()
    renames: tuple[Rename, ...] = ()
    transforms: tuple[Transform, ...] = ()
    configs: ConfigPolicy = ConfigPolicy()
    curves: CurvePolicy = CurvePolicy()
    tensors: TensorPolicy = TensorPolicy()
    ops: OpPolicy = OpPolicy()
    performance: PerformancePolicy = PerformancePolicy()
    noise: NoisePolicy = NoisePolicy()
