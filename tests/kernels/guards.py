"""Arrays between pages that fault when touched."""

import ctypes
import mmap

import numpy as np


def guarded(array, at_end):
    """A copy that starts or ends right at a page with no access."""
    page = mmap.PAGESIZE
    room = -(-max(array.nbytes, 1) // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    copy = np.frombuffer(memory, array.dtype, array.size, page + at_end * (room - array.nbytes)).reshape(array.shape)
    copy[...] = array
    return copy
