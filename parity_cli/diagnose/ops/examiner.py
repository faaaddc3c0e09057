"""What the norm, sum and extremes of an operator's tensors show."""

import math
from collections.abc import Iterable

from parity_cli.diagnose.examiner import Examiner
from parity_cli.diagnose.values.examine import as_cause
from parity_cli.diagnose.values.run_sizes import sizes_of
from parity_cli.diagnose.values.summaries import figures_of, from_figures
from parity_cli.model.finding import Finding
from parity_cli.model.ops import OpEvidence
from parity_cli.model.report import Cause


class OpExaminer(Examiner):
    has_only_summaries = True

    def causes(self, found: Finding) -> Iterable[Cause]:
        traces = self.evidence.find(OpEvidence)
        call = found.code, found.rank, found.step, found.order
        for other, *tensors in traces.mismatches if traces else ():
            if (other.code, other.rank, other.step, other.order) != call:
                continue
            ours, theirs = (figures_of(side.summary, math.prod(side.shape)) for side in tensors)
            if ours and theirs and (shown := from_figures(ours, theirs, sizes_of(self.evidence))):
                kind = "input" if found.code == "input_differs" else "output"
                yield as_cause(shown, found, kind=kind)
            return
