"""What lets several stages of one process use a GPU at once: a CUDA stream for each, and no device-wide calls."""

import ctypes
import threading

import torch

CU_STREAM_NON_BLOCKING = 1
# Synchronising the device, or freeing its memory, breaks a CUDA graph capture on any other thread.
capture_lock = threading.RLock()


def use_own_stream() -> None:
    """Gives this thread a stream. `torch.cuda.Stream` hands out 32 in turn, so another stage could get the same one."""
    torch.cuda.current_stream().synchronize()  # makes the CUDA context current on this thread
    stream = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(stream), CU_STREAM_NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate failed with CUDA error {status}")
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream.value or 0))


def release_cached_memory() -> None:
    """Waits for this thread's stream, and returns freed memory to the driver. Raises if the CUDA context is lost."""
    torch.cuda.current_stream().synchronize()
    with capture_lock:
        torch.cuda.empty_cache()
