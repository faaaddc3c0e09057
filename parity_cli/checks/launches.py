"""Whether the processes of a case and of its baseline ran to their end."""

from collections.abc import Iterator, Sequence

from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.report import CheckResult, conclude
from parity_cli.readers.matrix import RESULTS, Launch


def judge_launches(launches: list[Launch], expected: Sequence[str] = ()) -> CheckResult:
    findings = [found for launch in launches for found in _findings(launch)]
    for name in expected:
        if all(launch.name != name for launch in launches):
            message = f"{RESULTS} has no launch of {name}, so its evidence may be of an earlier run"
            findings.append(blocked("launch_blocked", message, "run the case again", name=name))
    return conclude("launch", findings, compared=len(launches), unit="launches")


def _findings(launch: Launch) -> Iterator[Finding]:
    codes = [code for code in launch.returncodes or () if code]
    status = (launch.status or "").upper()
    next_step = f"read cases/{launch.name}/stderr.log, and run the case again"
    reason = f": {launch.reason}" if launch.reason else ""
    if status == "FAIL" or (codes and status != "BLOCKED"):
        ending = f"exited with code {codes[0]}" if codes else "failed"
        message = f"{launch.name} {ending}{reason}"
        yield fail("launch_failed", message, name=launch.name, details={"next": next_step})
    elif status != "PASS" and (status or not launch.returncodes or None in launch.returncodes):
        message = f"{launch.name} did not run to its end{reason}"
        yield blocked("launch_blocked", message, next_step, name=launch.name)
