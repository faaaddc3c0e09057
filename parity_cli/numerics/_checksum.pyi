from typing import Any

import numpy as np
from numpy.typing import NDArray

def scan(
    runs: NDArray[Any],
    item_size: int,
    starts: NDArray[np.int64],
    signs: NDArray[np.float32],
    out: NDArray[np.float64],
    /,
) -> None: ...
