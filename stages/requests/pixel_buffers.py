"""Keeps large decoded pictures and videos from filling the ingress's memory. Imports no torch.

A call to a stage may have to be made again, so a request's pixels must last as long as it does. Large arrays are
therefore mapped from temporary files, and their memory is given back once a stage has them.
"""

import asyncio
import ctypes
import functools
import math
import mmap
import os
import tempfile
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stages.errors import Unavailable

LARGE_BYTES = 16 * 2**20
LARGE_RESIZES = ThreadPoolExecutor(2, "resize")  # each holds a copy of its source
MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
T = TypeVar("T")


def allocate(*shape: int) -> NDArray[np.uint8]:
    if (size := math.prod(shape)) < LARGE_BYTES:
        return np.empty(shape, np.uint8)
    try:
        with tempfile.TemporaryFile(prefix="stagegraph-") as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # or a full disk would end the process with SIGBUS
                os.posix_fallocate(file.fileno(), 0, size)
            return np.ndarray(shape, np.uint8, mmap.mmap(file.fileno(), size))
    except OSError as error:
        raise Unavailable(f"the server's temporary folder cannot hold a decoded upload ({error.strerror})") from None


def page_out(array: NDArray[np.uint8]) -> None:
    """Gives back the memory of an array from `allocate`. Its values stay, and are read from its file if needed."""
    if isinstance(array.base, mmap.mmap):
        array.base.madvise(mmap.MADV_DONTNEED)


async def resize_off_loop(
    sources: Iterable[NDArray[np.uint8]], resize: Callable[..., T], *args: Any, **kwargs: Any
) -> T:
    """Runs a flow's resizing of these sources on a thread. Large ones take turns, and others do not wait for them."""
    work = functools.partial(resize, *args, **kwargs)
    if sum(source.nbytes for source in sources) < LARGE_BYTES:
        return await asyncio.to_thread(work)
    return await asyncio.get_running_loop().run_in_executor(LARGE_RESIZES, run_and_free, work)


def run_and_free(work: Callable[[], T]) -> T:
    """Runs work that takes much memory for a while, and then returns that memory to the system.

    glibc would keep it for the thread that used it, so a pool would come to hold each thread's peak.
    """
    try:
        return work()
    except Exception as error:
        cause: BaseException | None = error
        while cause:  # its frames would hold their pixels until the next garbage collection
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        if MALLOC_TRIM:
            MALLOC_TRIM(0)
