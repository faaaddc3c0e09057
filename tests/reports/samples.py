"""Reports that use every part of the model, built without evidence."""

import math

from parity_cli.model.exhibits import (
    ConfigDifference,
    CurvePlot,
    ErrorCell,
    Figure,
    OperatorContext,
    OperatorLine,
    TensorRow,
)
from parity_cli.model.finding import blocked, fail
from parity_cli.model.place import Place, Stage
from parity_cli.model.report import Case, Cause, Divergence, NotChecked, Report, conclude
from parity_cli.model.verdict import Verdict, combine

HOSTILE = (
    "</script><img src=x onerror=alert(1)>|**b**`c`[/x][bold]"
    "[l](//example.invalid)\x1b[31m\x00\n# h ]]>&amp;\u202e\ud800"
)
PARTS = ("attn.qkv.weight", "attn.out.weight", "mlp.up.weight", "mlp.down.weight")


def curve(name="loss", *, steps=200, bad_from=None, allowed=1e-3):
    numbers = range(1, steps + 1)
    baseline = [2 + 8 / math.sqrt(step) for step in numbers]
    gap = [
        2e-3 * (step - bad_from + 1) if bad_from and step >= bad_from else allowed * (step % 7) / 20
        for step in numbers
    ]
    return CurvePlot(
        name=name,
        verdict=Verdict.FAIL if bad_from else Verdict.PASS,
        points=steps,
        first_failure=bad_from,
        steps=list(numbers),
        baseline=baseline,
        candidate=[value + off for value, off in zip(baseline, gap, strict=True)],
        gap=gap,
        allowed=[allowed] * steps,
    )


def curves_check(name="loss", *, bad_from=None, **shape):
    details = {
        "first": f"step {bad_from}  baseline 2.31407  candidate 2.31952",
        "limit": "atol=0.001 (parity.toml)",
        "passes": "with --atol 0.33",
    }
    message = f"{name}: steps are outside tolerance"
    findings = [fail("out_of_tolerance", message, step=bad_from, name=name, details=details)]
    return conclude(
        "curves",
        findings if bad_from else [],
        compared=200,
        unit="values",
        limits=["atol=0.001 (parity.toml)"],
        notes=["inputs not verified"],
        curves=[curve(name, bad_from=bad_from, **shape)],
    )


def tensors_check(*, layers=12, bad_from=5, prefix="model.layers"):
    rows = []
    for layer in range(layers):
        for position, part in enumerate(PARTS):
            failed = layer >= bad_from and part.startswith("mlp")
            error = (1e-2 * (layer + 1) if failed else 1e-5) * (1 + position / 7)
            rows.append(
                TensorRow(
                    name=f"{prefix}.{layer}.{part}",
                    verdict=Verdict.FAIL if failed else Verdict.PASS,
                    shape=(64, 16),
                    dtype="float32",
                    elements=1024,
                    differing=1000,
                    max_abs=error * 3,
                    rel_l2=error,
                    pcc=1 - error**2,
                    over_limit=error / 1e-3,
                )
            )
    findings = [
        fail("out_of_tolerance", f"{row.name} is outside tolerance", name=row.name)
        for row in rows
        if row.verdict is Verdict.FAIL
    ]
    cells = [ErrorCell(name=row.name, step=None, over_limit=row.over_limit) for row in rows]
    return conclude(
        "tensors", findings, compared=len(rows), unit="tensors", tensors=rows, error_map=cells
    )


def configs_check(path="optimizer.lr"):
    difference = ConfigDifference(
        path=path, baseline=1e-3, candidate={path: 2}, verdict=None, reason="not an invariant"
    )
    return conclude("configs", [], compared=31, unit="settings", differences=[difference])


def performance_check(name="step time"):
    figures = [Figure(name=name, unit="s", baseline=0.5, candidate=0.55)]
    return conclude("performance", [], compared=1, unit="figures", gated=False, figures=figures)


def ops_check(module="model.layers.5.mlp"):
    lines = [
        OperatorLine(operator="aten.mm", module=module, status="same"),
        OperatorLine(
            operator="aten.gelu", module=module, status="differs", focus=True, source="net.py:7"
        ),
    ]
    return conclude(
        "ops",
        [fail("operator_differs", f"aten.gelu in {module} differs", name=module)],
        compared=2,
        unit="operators",
        operators=[OperatorContext(title="first difference", rank=0, lines=lines)],
    )


def report_of(*checks, **fields):
    fields = {"baseline": "runs/a", "candidate": "runs/b", **fields}
    return Report(
        verdict=combine(check.verdict for check in checks),
        checks=list(checks),
        command=f"parity compare {fields['baseline']} {fields['candidate']}",
        **fields,
    )


def passing():
    return report_of(
        configs_check(),
        curves_check(),
        not_checked=[NotChecked("ops", "no evidence on either side")],
    )


def failing(name=None):
    """With `name`, every text that can come from evidence holds it."""
    named = {} if name is None else {"baseline": name, "notes": [name], "policy": {name: name}}
    given = [name] if name else []
    return report_of(
        configs_check(*given),
        curves_check(*given, bad_from=41),
        tensors_check(prefix=name or "model.layers"),
        ops_check(*given),
        performance_check(*given),
        first_divergence=Divergence(
            step=41,
            stage=Stage.FORWARD,
            name=name or "model.layers.5.mlp",
            check="tensors",
            message=name or "the output is outside tolerance",
            last_agreed=Place(step=40, stage=Stage.OPTIMIZER),
        ),
        causes=[
            Cause(code="scaled", name=name, message="the candidate is 2 × baseline", rule=name)
        ],
        not_checked=[NotChecked(name or "batches", "no evidence on either side")],
        **named,
    )


def blocked_report():
    finding = blocked("damaged", "runs/b/metrics.jsonl, line 7: cut short", "copy the file again")
    return report_of(configs_check(), conclude("curves", [finding], compared=6, unit="values"))


def matrix(name="tp2"):
    cases = [
        Case(name="rerun", kind="same", report=passing()),
        Case(name=name, kind="cross", report=failing()),
        Case(name="resumed", kind="resume", report=blocked_report()),
    ]
    repeated = [fail("differs", f"{name}: it differs"), blocked("damaged", "resumed: cut", "copy")]
    checks = [conclude("matrix", repeated, compared=len(cases), unit="cases")]
    return Report(verdict=Verdict.FAIL, baseline="validation/baseline", checks=checks, cases=cases)
