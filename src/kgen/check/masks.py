"""Questions about arrays of truth values, asked in the way that is quick on CuPy too.

CuPy's `any` and `all` compile a kernel for seconds and then run it in one block. Its `max` of fewer than 2^31 bytes is
compiled already, and uses the whole chip.
"""

import numpy as np

from kgen.tables.functions import Array

_CHUNK = 1 << 30


def first_true(mask: Array) -> tuple[int, ...] | None:
    flags = mask.ravel().view("uint8")
    for start in range(0, flags.size, _CHUNK):
        if (chunk := flags[start : start + _CHUNK]).max():
            return tuple(int(index) for index in np.unravel_index(start + int(chunk.argmax()), mask.shape))
    return None


def any_true(mask: Array) -> bool:
    flags = mask.ravel().view("uint8")
    return any(flags[start : start + _CHUNK].max() for start in range(0, flags.size, _CHUNK))
