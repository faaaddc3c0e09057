"""A small `compare`, as a whole process, against `import torch`."""

from benchmarks.harness import PARITY, PYTHON, measure, show
from tests.command import FIXTURES


def main():
    sides = FIXTURES / "cases/baseline", FIXTURES / "cases/reordered"
    ours = measure(PARITY, "compare", *sides, "--policy", FIXTURES / "policy.toml", repeats=7)
    torch = measure(PYTHON, "-c", "import torch", repeats=5)
    show("compare on two small cases", ours)
    show("import torch", torch)
    show("share of the time of import torch", ours.seconds / torch.seconds, at_most=0.25)


if __name__ == "__main__":
    main()
