"""Tidies a replica's memory once it has started."""

import ctypes
import gc


def settle() -> None:
    """Gives back what loading left behind, and keeps later collections from walking the rest, which would stall."""
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
