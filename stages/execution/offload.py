"""The parts of CPU offloading: weights kept in host memory, and copied to the GPU by block or by stage."""

import contextlib
import fcntl
import itertools
import os
import tempfile
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

ALIGNMENT = 512
LOCKS = Path(tempfile.gettempdir())
TIME_SLICE_S = 8.0  # swapping stages takes under a second, so it costs under a tenth of the time


def _pin(host: Tensor, owner: object) -> None:
    """Pins the memory in place, because torch's pinned allocator would round its size up to a power of two."""
    if len(host):
        cudart = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(host.data_ptr(), len(host), 0))
        weakref.finalize(owner, cudart.cudaHostUnregister, host.data_ptr()).atexit = False


class PinnedWeights:
    """A group of weights with a pinned host copy, and one GPU buffer that is allocated and freed on demand.

    The tensors keep their identity, device and strides while offloaded, so views and compiled code stay valid.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        tensors = list(tensors)
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        sizes = (-(-storage.nbytes() // ALIGNMENT) * ALIGNMENT for storage in storages.values())
        *starts, size = itertools.accumulate(sizes, initial=0)
        offsets = dict(zip(storages, starts, strict=True))
        self.host = torch.empty(size, dtype=torch.uint8)
        self.buffer = torch.empty(size, dtype=torch.uint8, device=device)
        for tensor in tensors:
            address = tensor.untyped_storage().data_ptr()
            if (storage := storages.pop(address, None)) is not None:
                self.host[offsets[address] :][: storage.nbytes()].copy_(self.host.new_empty(0).set_(storage))
            offset = offsets[address] // tensor.element_size() + tensor.storage_offset()
            moved = torch.empty(0, dtype=tensor.dtype, device=device)
            tensor.data = moved.set_(self.buffer.untyped_storage(), offset, tensor.shape, tensor.stride())
        self.copied: torch.cuda.Event | None = None
        self.drop()

    def pin(self) -> None:
        if self.buffer.is_cuda:
            _pin(self.host, self)

    def host_copy(self, tensor: Tensor) -> Tensor | None:
        """Returns the host's copy of a tensor, or None if the tensor is not in this group."""
        if tensor.untyped_storage() is not self.buffer.untyped_storage():
            return None
        return self.host.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def fetch(self, stream: torch.cuda.Stream | None = None) -> None:
        """Copies the weights to the GPU. With a stream the copy is asynchronous, so call `wait` before using them."""
        if self.buffer.untyped_storage().nbytes():
            return
        self.buffer.untyped_storage().resize_(len(self.host))
        if stream is None:
            self.buffer.copy_(self.host)
            return
        stream.wait_stream(torch.cuda.current_stream())  # earlier kernels may still be using this memory
        with torch.cuda.stream(stream):
            self.buffer.copy_(self.host, non_blocking=True)
        self.copied = stream.record_event()

    def wait(self) -> None:
        if self.copied is not None:
            self.copied.wait()
            self.copied = None

    def drop(self) -> None:
        self.wait()
        self.buffer.untyped_storage().resize_(0)


class DeviceBuffer:
    """Saves GPU tensors in host memory while a stage sleeps. The host buffer is reused, since pinning is slow."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = {id(storage): storage for tensor in tensors if (storage := tensor.untyped_storage()).nbytes()}
        sizes = [storage.nbytes() for storage in storages.values()]
        host = torch.empty(sum(sizes), dtype=torch.uint8)
        _pin(host, self)
        self.pairs = list(zip(storages.values(), host.split(sizes), strict=True))

    def offload(self) -> None:
        for storage, host in self.pairs:
            if storage.nbytes():
                host.copy_(host.new_empty(0, device=storage.device).set_(storage))
                storage.resize_(0)

    def restore(self) -> None:
        """Copies the tensors back. It can be called again if the GPU runs out of memory halfway."""
        for storage, host in self.pairs:
            if not storage.nbytes():
                storage.resize_(len(host))
                host.new_empty(0, device=storage.device).set_(storage).copy_(host)


class LayerPrefetcher:
    """Keeps two transformer blocks on the GPU: the one that runs, and the next, which is being prefetched."""

    def __init__(self, blocks: Sequence[PinnedWeights]) -> None:
        self.blocks = blocks
        self.stream = torch.cuda.Stream() if blocks[0].buffer.is_cuda else None
        self.present: list[PinnedWeights] = []

    def load_block(self, index: int) -> None:
        wanted = [self.blocks[index], self.blocks[(index + 1) % len(self.blocks)]]
        self.keep_only(wanted)
        for block in wanted:
            block.fetch(self.stream)
        wanted[0].wait()

    def keep_only(self, wanted: list[PinnedWeights]) -> None:
        for block in self.present:
            if block not in wanted:
                block.drop()
        self.present = wanted


class DeviceLock:
    """Lets one offloaded stage at a time have its weights on a GPU. It uses file locks, which a crash releases.

    The next waiter holds a second lock, `queue`. That tells the holder that someone waits, and stops it from acquiring
    the GPU again first.
    """

    def __init__(self, gpu: str) -> None:
        stem = LOCKS / f"stagegraph-{os.getuid()}-{gpu}"
        flags = os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW
        self.gpu, self.queue = (os.open(f"{stem}.{name}", flags, 0o600) for name in ("card", "queue"))
        self.since: float | None = None

    def try_acquire(self) -> bool:
        """Never blocks. After it returns False, keep calling it or call `release`, since `queue` may be held."""
        if self.since is None and _lock(self.queue) and _lock(self.gpu):
            fcntl.flock(self.queue, fcntl.LOCK_UN)
            self.since = time.monotonic()
        return self.since is not None

    def should_yield(self) -> bool:
        """Whether the holder has used up its time slice while another stage waits."""
        if self.since is None or time.monotonic() - self.since < TIME_SLICE_S:
            return False
        nobody_waits = _lock(self.queue)
        fcntl.flock(self.queue, fcntl.LOCK_UN)
        return not nobody_waits

    def release(self) -> None:
        self.since = None
        for lock in (self.gpu, self.queue):
            fcntl.flock(lock, fcntl.LOCK_UN)


def _lock(descriptor: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
