from functools import partial

import pytest

from tests.curves.runs import check


@pytest.fixture
def curves(tmp_path):
    """Compare two lists of rows, or two files' contents: `curves(baseline, candidate, ...)`."""
    return partial(check, tmp_path)
