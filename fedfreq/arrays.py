"""Names for the array types in signatures, and one guard for their arithmetic."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Words = NDArray[np.uint64]

TINY = 1e-12  # stands for 0 in a divisor or a logarithm
