"""Two ZeRO-3 checkpoints of 1 GiB, against DeepSpeed's own consolidation and `assert_close`.

DeepSpeed writes them and is the peer, so this needs the environment of `make integration`.
"""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import PYTHON, measure, show

SAVE = """
import sys, deepspeed, torch
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(22)))
zero = {"stage": 3, "reduce_bucket_size": 5_000_000, "sub_group_size": 10_000_000}
config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.backward(engine(torch.ones(1, 2048)).sum())
engine.step()
engine.save_checkpoint(sys.argv[1])
for masters in engine.optimizer.fp32_partitioned_groups_flat:
    masters.data.mul_(1 + 2**-23)
engine.save_checkpoint(sys.argv[2])
"""

CONSOLIDATE = """
import sys, torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
baseline, candidate = map(get_fp32_state_dict_from_zero_checkpoint, sys.argv[1:])
for name in baseline:
    torch.testing.assert_close(candidate[name], baseline[name])
"""


def main():
    python = PYTHON if find_spec("deepspeed") else ".venv-integration/bin/python"
    if not Path(python).exists():
        show("ZeRO-3", "not measured: run `make integration` first, which installs DeepSpeed")
        return
    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        script, *sides = (Path(folder, name) for name in ("save.py", "baseline", "candidate"))
        script.write_text(SAVE)
        launch = [python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        measure(*launch, *loopback, script, *sides, repeats=1)
        show("GiB a side", sum(file.stat().st_size for file in sides[0].rglob("*.pt")) / 2**30)
        peer = measure(python, "-c", CONSOLIDATE, *sides, repeats=1)
        show("DeepSpeed and assert_close, weights only", peer)
        for label, flags in (("weights only", ["--weights-only"]), ("with the moments", [])):
            ours = measure(
                PYTHON,
                "-m",
                "parity_cli",
                "compare-checkpoints",
                *sides,
                "--preset",
                "dtype",
                *flags,
            )
            show(f"parity, {label}", ours)
            show(f"times faster, {label}", peer.seconds / ours.seconds, at_least=5)
            show(f"peak MiB, {label}", ours.mib, at_most=200)


if __name__ == "__main__":
    main()
