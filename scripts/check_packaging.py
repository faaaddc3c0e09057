"""Install the committed project in each way that users do, and run the main job: `make packaging`.

Each install goes into a bare environment outside the checkout.
"""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
UV = Path(sys.executable).with_name("uv")
NO_COMPILER = {"CC": "/nonexistent/cc"}
SHIPPED = """
import importlib.resources, importlib.util, sys
package = importlib.resources.files("parity_cli")
assert [name for name in sys.argv[2:] if not package.joinpath(name).is_file()] == []
assert (importlib.util.find_spec("torch") is not None) == ("[torch]" in sys.argv[1])
"""
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, cwd, env=None, expect=0):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode != expect:
        sys.exit(f"{command} ended in {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def lowest_versions():
    return [
        requirement.split(",")[0].replace(">=", "==") for requirement in PROJECT["dependencies"]
    ]


def check(label, folder, requirements, *, compiled, env=None, cache=None):
    home = Path(tempfile.mkdtemp(dir=folder))
    python, parity = home / "env/bin/python", home / "env/bin/parity"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=home)
    install = [UV, "pip", "install", "--python", python, "--cache-dir", cache or home / "cache"]
    if "[torch]" in str(requirements[0]):  # pip honours its configured CPU wheels
        run(sys.executable, "-m", "pip", "--python", python, "install", "torch==2.13.0", cwd=home)
    run(*install, *requirements, cwd=home, env=env)
    version = run(parity, "--version", cwd=home).strip()
    if ("numpy" in version.lower()) == compiled:
        sys.exit(f"{label}: the wrong kernel is in use: {version}")
    tracked = run("git", "ls-files", cwd=ROOT / "parity_cli").split()
    files = [name for name in tracked if not name.endswith((".c", ".h")) and name != "schemas"]
    run(python, "-c", SHIPPED, requirements[0], *files, cwd=home)
    json.loads(run(parity, "schema", "report", cwd=home))
    cases, formats = ROOT / "fixtures/cases", ROOT / "fixtures/formats"
    compare = [parity, "compare", "--policy", ROOT / "fixtures/policy.toml", cases / "baseline"]
    reports = ["--html", "r.html", "--junit", "r.xml", "--markdown", "r.md", "--json", "r.json"]
    run(*compare, cases / "reordered", cwd=home)
    run(*compare, cases / "faulty", *reports, cwd=home, expect=1)
    run(parity, "report", "r.json", cwd=home, expect=1)
    run(parity, "compare", formats / "trainer/a", formats / "trainer/b", cwd=home)
    (home / "config.yaml").write_text("lr: 1e-5\n")
    run(parity, "compare", "config.yaml", "config.yaml", cwd=home)
    print(f"ok  {label}: {version}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run("git", "clone", "--quiet", ROOT, "source", cwd=folder)
        run(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=folder)
        [wheel], [sdist] = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
        url = f"parity-cli @ git+{(folder / 'source').as_uri()}"
        check("wheel, no compiler", folder, [wheel], compiled=True, env=NO_COMPILER)
        check("wheel, lowest dependencies", folder, [wheel, *lowest_versions()], compiled=True)
        for label, source in (("sdist", sdist), ("git URL", url)):
            check(label, folder, [source], compiled=True)
            check(f"{label}, no compiler", folder, [source], compiled=False, env=NO_COMPILER)
        extras = [extra for extra in PROJECT["optional-dependencies"] if extra != "dev"]
        cache = folder / "cache"
        for extra in extras:
            check(f"wheel, {extra}", folder, [f"{wheel}[{extra}]"], compiled=True, cache=cache)
        light = ",".join(extra for extra in extras if extra != "torch")
        check(
            f"git URL, {light}",
            folder,
            [url.replace(" @", f"[{light}] @")],
            compiled=True,
            cache=cache,
        )


if __name__ == "__main__":
    main()
