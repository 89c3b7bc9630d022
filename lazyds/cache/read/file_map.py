"""A file that is mapped into memory, and that holds no file descriptor."""

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

from lazyds.model.column import Array

if sys.platform == "win32":

    def map_file(descriptor: int, size: int) -> Array:
        """A file's bytes, read-only. They are mapped for as long as any view of them lives."""
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)

    def advise(address: int, size: int, advice: str) -> None:
        """Windows has no `madvise`."""

else:
    # Python's own maps each hold a descriptor before 3.13, and their `madvise` holds the GIL.
    _libc = ctypes.CDLL(None, use_errno=True)
    _RANGE = ctypes.c_void_p, ctypes.c_size_t
    _libc.mmap.argtypes = *_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    _libc.mmap.restype = ctypes.c_void_p
    _libc.munmap.argtypes = _RANGE
    _libc.madvise.argtypes = *_RANGE, ctypes.c_int
    _FAILED = ctypes.c_void_p(-1).value

    class _Pages:
        """What owns a map, as the base of the arrays that view it."""

        def __init__(self, address: int, size: int) -> None:
            data = address, True
            self.__array_interface__ = {
                "data": data,
                "shape": (size,),
                "typestr": "|u1",
                "version": 3,
            }
            # Threads may still be reading when the interpreter exits.
            weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def map_file(descriptor: int, size: int) -> Array:
        """A file's bytes, read-only. They are mapped for as long as any view of them lives."""
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return np.asarray(_Pages(address, size))

    def advise(address: int, size: int, advice: str) -> None:
        """Give the advice that `mmap` has under this name. A system may lack it, or refuse it."""
        if (code := getattr(mmap, advice, None)) is not None:
            slack = address % mmap.PAGESIZE
            _libc.madvise(address - slack, size + slack, code)
