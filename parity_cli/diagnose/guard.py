"""A verdict must outlive any fault in its explanation."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from parity_cli.model.errors import EvidenceError

LOG = logging.getLogger("parity_cli.diagnose")


@contextmanager
def optional() -> Iterator[None]:
    """Give up on this part of the diagnosis if it raises. The rest goes on."""
    try:
        yield
    except EvidenceError as error:
        LOG.info("evidence could not be read again: %s", error)
    except Exception:
        LOG.debug("a part of the diagnosis failed", exc_info=True)
