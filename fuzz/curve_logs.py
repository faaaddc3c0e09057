"""Console logs, in many styles and through a pattern."""

from tests.formats.log_styles import STYLES
from tests.formats.reading import FORMATS, LOSSES, read
from tests.formats.test_console import DIALECTS, TORCHTITAN, log


def seeds():
    texts = [log(form, LOSSES[:4]) + evaluation for form, evaluation, _ in DIALECTS.values()]
    texts += [style.log(LOSSES[:5]) for style in STYLES.values()]
    ranks = log("[rank0]:" + TORCHTITAN, [-1, -1]) + log("[rank1]:" + TORCHTITAN, LOSSES[:2])
    return [*map(str.encode, [*texts, ranks]), (FORMATS / "trainer/a.log").read_bytes()]


def parse(data):
    read(data)
    read(data, pattern=r"(?P<step>\d+)\D{1,20}loss\W{1,4}(?P<loss>[\d.]+)")
