"""Logs of one curve, as scripts and frameworks print it: two epochs of four records each."""

from dataclasses import dataclass

LOSSES = [4.8123, 4.3771, 4.0519, 3.7942, 3.6025, 3.4486, 3.3107, 3.2468]
TENS = list(range(10, 81, 10))
ONES = list(range(1, 9))


@dataclass
class Style:
    """In each format: `s` is the step, `e` the epoch, `i` the step within it, `x` the loss."""

    line: str
    steps: list[int] | None  # as they should be read; None where the log has none
    opens: str = ""  # each epoch
    closes: str = ""
    start: str = ""
    end: str = ""

    def log(self, losses=LOSSES):
        text = self.start
        for n, loss in enumerate(losses, 1):
            within = (n - 1) % 4 + 1
            values = {"n": n, "s": 10 * n, "e": (n + 3) // 4, "z": (n - 1) // 4, "i": 10 * within}
            values |= {"x": f"{loss:.4f}", "j": within}
            parts = [self.opens * (within == 1), self.line + "\n", self.closes * (within == 4)]
            text += "".join(parts).format(**values)
        return text + self.end


BAR = "\rEpoch {z}: {i}%|██   | {j}/4 [00:0{j}<00:03,  1.02it/s, v_num=0, train_loss={x}]"
SOURCE = """import torch
lr = 3e-4
loss = 0.0
# step 10 loss 9.1234 with the old recipe
print(f"step {step} loss {loss:.4f}")
max_steps = 80
"""

STYLES = {
    "losses": Style("step {s} losses: {{'ce': 9.{n}1, 'total': {x}}}", TENS),
    "micro-batches on their own lines": Style(
        "micro_step {n}1 loss 9.{n}1\nmicro_step {n}2 loss 8.{n}\nstep {s} loss {x}", TENS
    ),
    "logged bar": Style(
        "2031-03-04T10:00:{n:02} - 0 - INFO :: Progress on:train {s}it/80it rate:1.2s/it"
        " remaining:10:00 elapsed:00:{n:02} postfix:loss={x}",
        TENS,
    ),
    "table of bars": Style(
        "\n   Epoch  GPU_mem  box_loss  Size\n"
        "\r   {n}/8    2.51G    9.9999   640:  50%|█ | 4/8 [00:01<00:01,  3.1it/s]"
        "\r   {n}/8    2.51G    {x}   640: 100%|██| 8/8 [00:02<00:00,  3.1it/s]",
        ONES,
    ),
    "prefixed box": Style(
        "node-0: -------\nnode-0: | step | {s} |\nnode-0: | loss | {x} |\nnode-0: -------", TENS
    ),
    "words": Style("step {s} loss {x} lr 0.001", TENS, start=SOURCE),
    "loss first": Style("loss={x} iter={s}", TENS, end="best: loss=9.1000 iter=80\n"),
    "two counters": Style("Epoch [{e}/2], Step [{i}/40], Loss: {x}", TENS),
    "samples": Style(
        "Train Epoch: {e} [{i}/40 (25%)]\tLoss: {x}",
        TENS,
        closes="\nTest set: Average loss: 9.{e}000, Accuracy: 98/100 (98%)\n\n",
    ),
    "bare pair": Style("[{e}, {i:5d}] loss: {x}", None, end="Finished Training\n"),
    "count after the loss": Style(
        "loss: {x}  [{i:>5d}/   40]",
        TENS,
        opens="Epoch {e}\n-------\n",
        closes="Test Error: \n Accuracy: 45.1%, Avg loss: 9.{e}000 \n",
    ),
    "meters": Style(
        "Epoch: [{z}][{i:3d}/40]\tTime  0.301 ( 0.412)\tLoss {x} (9.1000)\tAcc@1  1.56 (  0.78)",
        TENS,
        closes="Test: [ 0/9]\tTime 0.2 (0.2)\tLoss 9.{e}000 (9.1000)\n * Acc@1 1.2\n",
    ),
    "timm": Style("Train: {z} [{i:4d}/40 ( 25%)]  Loss: {x} (9.10)  LR: 1.000e-04", TENS),
    "mmengine": Style(
        "03/04 10:00:{n:02} - mmengine - INFO - Epoch(train) [{e}][{i}/40]  lr: 2.0e-02  loss: {x}",
        TENS,
        closes="03/04 10:00:09 - mmengine - INFO - Epoch(val) [{e}][9/9]  loss: 9.1000\n",
    ),
    "word model": Style(
        "| epoch {e:3d} | {i:5d}/   40 batches | lr 20.00 | ms/batch 15.12 | loss {x} | ppl 9.10",
        TENS,
        closes="| end of epoch {e:3d} | time: 5.12s | valid loss  9.10 | valid ppl 99.10\n",
    ),
    "epoch above": Style(
        "Epoch {n}/8\n----------\ntrain Loss: {x} Acc: 0.71\nval Loss: 9.{n}000 Acc: 0.61", ONES
    ),
    "titled blocks": Style("Epoch {n}\nTrain:\n  loss: {x}\nValidation:\n  loss: 9.{n}000", ONES),
    "epoch below": Style("loss: {x}\nEpoch {n} done", None),
    "epoch means": Style("Epoch {n}, Average Loss: {x}", ONES),
    "means beside steps": Style(
        "Epoch {e} step {s} loss {x}", TENS, closes="Epoch {e} loss 9.{e}\n"
    ),
    "both phases": Style("Epoch {n} | Train: loss {x} acc 0.9 | Val: loss 9.{n}0 acc 0.8", ONES),
    "estimates": Style("step {s}: train loss {x}, val loss 9.{n}000", TENS),
    "keras": Style(
        "Epoch {n}/8\n\r 1/40 [>....] - ETA: 1s - loss: 9.{n}000\b\b\b"
        "\r40/40 [=====] - 1s 2ms/step - loss: {x} - accuracy: 0.9 - val_loss: 9.1000",
        ONES,
        end="9/9 [=====] - 0s 1ms/step - loss: 9.5000 - accuracy: 0.8\n",
    ),
    "quiet keras": Style("Epoch {n}/8\n40/40 - 1s - 9ms/step - loss: {x} - val_loss: 9.1", ONES),
    "bar": Style(BAR + BAR, ONES),
    "lagging bar": Style("\r  0%|   | 0/8 [00:00<?, ?it/s, loss={x}]", None),
    "print after a bar": Style("\rEvaluating: 100%|█| 5/5 [00:01<00:00]step {s} loss {x}", TENS),
    "sentence": Style("Training loss (for one batch) at step {s}: {x}", TENS),
    "after": Style("Loss after {s} iterations: {x}", TENS),
    "tensor": Style("Iteration {s}: loss = tensor({x}, device='cuda:0', grad_fn=<Nll0>)", TENS),
    "dict": Style("step {s} {{'loss': {x}, 'epoch': {e}}}", TENS),
    "json with a split": Style(
        'INFO:root:{{"step": {s}, "split": "train", "loss": "{x}"}}',
        TENS,
        closes='INFO:root:{{"step": {s}, "split": "val", "loss": "9.1"}}\n',
    ),
    "micro-batches": Style("iter {s}0 step {n} | loss train: {x}, val: n/a | 250.10 ms", ONES),
    "updates": Style("step {s} update {n} loss {x}", ONES),
    "thousands": Style("step {n},000 | tokens 1.5M | loss {x}", [1000 * n for n in ONES]),
    "suffix": Style("step:{n}K smpl:2K loss:{x}", [1000 * n for n in ONES]),
    "rounded suffix": Style("step:{e}K smpl:2K loss:{x}", None),
    "slurm": Style(" 0: step {s} loss {x}\n 1: step {s} loss {x}", TENS),
    "leading number": Style("{s}: loss {x}", TENS),
    "letter": Style("t={s} loss={x}", TENS),
    "loguru": Style("2031-03-04 10:00:00.123 | INFO | __main__:test:42 - it {s} loss {x}", TENS),
    "glog": Style("I0304 10:00:00.123456 1401 writer.py:48] [{s}] grad_norm=1.5, loss={x}", TENS),
    "two handlers": Style("10:00:01 INFO step {s} loss {x}\nstep {s} loss {x}", TENS),
    "boxes": Style(
        "----\n| time/   |    |\n|    total_timesteps | {s} |\n|    loss  | {x} |\n----", TENS
    ),
    "episodes": Style("Episode {n}, steps {i}{e}, reward 1.5, loss {x}", ONES),
    "bars within a bar": Style("\r{e}|{n}|Loss: {x}: 12%|█ | {j}/4 [00:05<00:35, 5.0s/it]", ONES),
    "wrapped dict": Style("Step {s}\n{{'Loss/box': 0.3,\n 'Loss/total_loss': {x}}}", TENS),
    "full width": Style("step\uff1a{s}\uff0closs\uff1a{x}", TENS),
    "dashes": Style("[test-run] dev-gpu-1 step - {s} - loss - {x}", TENS),
    "two lines": Style("Step {s}\nLoss: {x}\n", TENS, closes="Evaluating...\nLoss: 9.{e}1\n"),
    "step below": Style("loss: {x}\nstep: {s}", None, start="start step: 0\n"),
    "one statement": Style(
        "Epoch {e} [{i}/40] loss {x}",
        TENS,
        closes="Validation\nEpoch {e} [10/20] loss 9.1\nEpoch {e} [20/20] loss 9.2\n",
    ),
    "table": Style(
        "{s:5} | {x} | 00:05",
        TENS,
        start="hello\n" * 70 + " step | train loss | time\n",
        closes="ok\n",
    ),
    "many figures": Style(
        "step:{s} - loss:{x}" + "".join(f" - top{k}:-{{s}}.{{n}}" for k in range(9)), TENS
    ),
    "cost": Style("Cost after iteration {s}: {x}", TENS),
    "no counter": Style("loss: {x}\nloss: {x}", None),
    "remark": Style("step {s} loss {x}", TENS, closes="Saved checkpoint at step {s}, loss 9.{e}\n"),
}

# Written after the reader, in other hands' manner. Each is read right or refused, never misread.
FURTHER = {
    "slurm job with a banner": Style(
        "[task 0] 2031/03/04 10:00:{n:02} >> upd {s:>6} :: tr_loss {x} :: |g| 0.91 :: 1.2k tok/s",
        TENS,
        start="SLURM_JOB_ID=4412 nodes=2\nloss_fn=CrossEntropyLoss(label_smoothing=0.1)\n",
    ),
    "ignite": Style(
        "2031-03-04 10:00:{n:02},001 trainer INFO: Epoch[{e}] Iteration[{s}/80] Loss: {x}",
        TENS,
        closes="Training Results - Epoch[{e}] Avg accuracy: 0.81 Avg loss: 9.{e}1\n"
        "Validation Results - Epoch[{e}] Avg accuracy: 0.79 Avg loss: 9.{e}7\n",
    ),
    "caffe": Style(
        "I0304 10:00:{n:02}.51 77 solver.cpp:218] Iteration {s} (9.8 iter/s, 1.02s/10"
        " iters), loss = {x}\n"
        "I0304 10:00:{n:02}.51 77 solver.cpp:237]     Train net output #0: loss = {x}"
        " (* 1 = {x} loss)\n"
        "I0304 10:00:{n:02}.51 77 sgd_solver.cpp:105] Iteration {s}, lr = 0.01",
        TENS,
        closes="I0304 10:00:09.51 77 solver.cpp:397]     Test net output #1: loss ="
        " 9.{e}1 (* 1 = 9.1 loss)\n",
    ),
    "marian": Style(
        "[2031-03-04 10:00:{n:02}] Ep. {e} : Up. {s} : Sen. 12,{s}0 : Cost {x} : Time"
        " 3.21s : L.r. 1.0e-04",
        TENS,
    ),
    "flax": Style(
        "epoch: {n:3d}, train_loss: {x}, train_accuracy: 91.20, test_loss: 9.{n}1,"
        " test_accuracy: 90.10",
        ONES,
    ),
    "kaggle": Style(
        "Epoch: [{e}][{i}/40] Elapsed 0m {n}s (remain 1m 2s) Loss: {x}(9.1000) Grad:"
        " 1204.5  LR: 0.00002",
        TENS,
        start="========== fold: 0 training ==========\n",
        closes="EVAL: [0/5] Elapsed 0m 1s (remain 0m 4s) Loss: 9.{e}1(9.1)\n"
        "Epoch {e} - avg_train_loss: 9.{e}3  avg_val_loss: 9.{e}4  time: 61s\n",
    ),
    "burn": Style(
        "TrainingProgress {{ items_processed: {s}, epoch: {e}, iteration: {s} }} Loss: {x}", TENS
    ),
    "julia": Style("┌ Info: training\n│   step = {s}\n│   loss = {x}f0\n└   lr = 0.001", TENS),
    "gym": Style(
        "global_step={s}, episodic_return=[21.]\nSPS: 912\nupdate #{n} | td loss {x} | eps 0.95",
        ONES,
    ),
    "notebook": Style(
        "  Batch {i:>5,}  of     40.    Elapsed: 0:00:{n:02}.    Loss {x}.",
        TENS,
        opens="\n======== Epoch {e} / 2 ========\nTraining...\n",
        closes="\n  Average training loss: 9.{e}1\n\nRunning Validation...\n "
        " Validation Loss: 9.{e}2\n",
    ),
}
