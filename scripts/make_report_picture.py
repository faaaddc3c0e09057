"""Make docs/report.png: `python -m scripts.make_report_picture`, after install-browser.sh.

The example GPT is trained twice. From one step on, the candidate doubles one weight's gradient.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import parity_cli
from examples.gpt import Settings, global_batch, loss_of, make_model
from parity_cli.capture import Recorder

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "report.png"
STEPS = 80
FAULT_STEP = 31
FAULTY_WEIGHT = "blocks.1.down.weight"


def train(run: str, *, faulty: bool) -> None:
    settings = Settings(layers=3)
    model = make_model(settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probed = ["blocks.?.up.weight", "blocks.?.down.weight", "head.weight"]
    with Recorder(run, model, optimizer, config=settings, names=probed) as recorder:
        for step in range(1, STEPS + 1):
            batch = global_batch(settings, step)
            recorder.batch(batch)
            loss = loss_of(model(batch["inputs"]), batch["targets"])
            loss.backward()
            if faulty and step >= FAULT_STEP:
                model.get_parameter(FAULTY_WEIGHT).grad *= 2
            optimizer.step()
            recorder.step(loss=loss)
            optimizer.zero_grad()


def photograph(page_file: Path) -> None:
    executable = os.environ.get("PARITY_BROWSER") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(viewport={"width": 1100, "height": 800})
        page.goto(page_file.as_uri())
        page.get_by_role("button", name="loss").first.click()
        last = page.locator(".map .key").first.bounding_box()
        height = page.evaluate("scrollY") + last["y"] + last["height"] + 6
        clip = {"x": 0, "y": 0, "width": 1100, "height": height}
        page.screenshot(path=PICTURE, full_page=True, clip=clip)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train("runs/baseline", faulty=False)
        train("runs/candidate", faulty=True)
        result = parity_cli.compare("runs/baseline", "runs/candidate", rtol=1e-4)
        parity_cli.report(result, html="report.html")
        photograph(Path("report.html").resolve())


if __name__ == "__main__":
    main()
