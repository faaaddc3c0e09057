"""A whole policy file."""

from typing import Literal

from parity_cli.model.checks import CheckName
from parity_cli.terms.acceptance import Acceptance
from parity_cli.terms.configs import ConfigPolicy
from parity_cli.terms.curves import CurvePolicy
from parity_cli.terms.logprobs import LogprobPolicy
from parity_cli.terms.models import ModelPolicy
from parity_cli.terms.names import Rename, Transform
from parity_cli.terms.noise import NoisePolicy
from parity_cli.terms.ops import OpPolicy
from parity_cli.terms.performance import PerformancePolicy
from parity_cli.terms.rules import Rule
from parity_cli.terms.section import Section
from parity_cli.terms.tensors import TensorPolicy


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
    module_replay: ModelPolicy = ModelPolicy()
    performance: PerformancePolicy = PerformancePolicy()
    logprobs: LogprobPolicy = LogprobPolicy()
    noise: NoisePolicy = NoisePolicy()
