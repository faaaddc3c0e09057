"""Small runs to compare, as case evidence and as other tools' logs."""

import hashlib
import json

import parity_cli


def digest(seed):
    return hashlib.sha256(str(seed).encode()).hexdigest()


def loss_at(step):
    return 2 + 7 / (step + 2) ** 0.5


def case_rows(steps=range(1, 9)):
    """Losses and norms are exact in binary, so rounding cannot move a limit."""
    return [
        {
            "step": step,
            "loss": 8.0,
            "grad_norm_pre_clip": 2.0,
            "grad_norm_post_clip": 1.0,
            "lr": 0.001 / step,
            "global_input_sha256": digest(step),
        }
        for step in steps
    ]


def log_rows(steps=range(1, 41)):
    return [
        {"step": step, "loss": loss_at(step), "grad_norm": loss_at(step) / 3, "lr": 1e-3 / 7}
        for step in steps
    ]


def edited(rows, at, **fields):
    """The rows with these fields changed at one step or several. `...` removes a field."""
    steps = [at] if isinstance(at, int) else at
    changed = [{**row, **fields} if row["step"] in steps else row for row in rows]
    return [{key: value for key, value in row.items() if value is not ...} for row in changed]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows):
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "".join(",".join(map(str, cells)) + "\n" for cells in lines)


def trainer_state(losses, every):
    """What the Hugging Face Trainer logs: the mean loss since its last log."""
    history = [
        {"step": end, "loss": sum(losses[end - every : end]) / every}
        for end in range(every, len(losses) + 1, every)
    ]
    return json.dumps({"global_step": len(losses), "log_history": history}, indent=1)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = jsonl(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def check(folder, baseline, candidate, **options):
    """The curves check on two files with this content."""
    sides = write(folder / "baseline", baseline), write(folder / "candidate", candidate)
    return parity_cli.compare_curves(*sides, **{"policy": {}, **options}).check("curves")


def outline(result):
    """Each finding as (verdict, code, name, step)."""
    return [(str(f.verdict), f.code, f.name, f.step) for f in result.findings]
