"""Decides when a stage's weights are on its GPU: always, only while it has work, or one block at a time."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from stages.contract import StageOptions
from stages.execution.offload import DeviceBuffer, DeviceLock, LayerPrefetcher, PinnedWeights
from stages.execution.streams import release_cached_memory
from stages.execution.upload import move_module, move_to_host


def _tensors(modules: Iterable[nn.Module]) -> dict[int, Tensor]:
    return {id(each): each for module in modules for each in itertools.chain(module.parameters(), module.buffers())}


class OffloadManager:
    def __init__(self, options: StageOptions, device: torch.device) -> None:
        self.options, self.device = options, device
        self.resident = not (options.enable_cpu_offload or options.enable_layerwise_offload)
        # These modes load into host memory first, because the model as stored may not fit on the GPU.
        self.deferred = bool(options.quantization) or not self.resident
        self.pending: list[nn.Module] = []
        self.on_demand: list[nn.Module] = []  # rarely used modules, which stay in host memory between uses
        self.address_version = 0  # incremented when the weights move, which invalidates CUDA graphs
        self.on_offload: list[Callable[[], None]] = []  # each frees other GPU memory when the weights leave
        self._groups: list[PinnedWeights] = []
        self._on_demand: PinnedWeights | None = None
        self._prefetcher: LayerPrefetcher | None = None
        self._device_lock: DeviceLock | None = None
        self._sleep_buffer: DeviceBuffer | None = None
        self._modules = weakref.WeakSet[nn.Module]()  # weak, since a stage may keep only a part of what it loads
        self.asleep = False
        if options.enable_cpu_offload:
            self._device_lock = DeviceLock(
                str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
            )

    def add(self, module: nn.Module) -> None:
        """Takes charge of a module that has just been loaded."""
        self._modules.update(module.modules())
        if self.deferred:
            move_to_host(module)
            self.pending.append(module)
        else:
            move_module(module, self.device)

    def move_to_device(self, blocks: Sequence[nn.Module] = ()) -> None:
        """Moves the loaded modules, after any fusion and quantisation. `blocks` are those to offload layerwise."""
        modules, self.pending = self.pending, []
        if modules:
            self._empty_cache()  # free what loading used before waiting for the GPU
        while not self.acquire():
            time.sleep(0.05)
        if self.on_demand and self._on_demand is None:
            self._on_demand = PinnedWeights(_tensors([module.cpu() for module in self.on_demand]).values(), self.device)
            self._on_demand.pin()
            self._empty_cache()
        if not modules:
            return
        layerwise = blocks if self.options.enable_layerwise_offload else ()
        skipped = _tensors([*layerwise, *self.on_demand])
        left = (each for key, each in _tensors(modules).items() if key not in skipped and each.is_cpu)
        rest = PinnedWeights(left, self.device)
        if layerwise:
            self._prefetcher = LayerPrefetcher(
                [PinnedWeights(_tensors([block]).values(), self.device) for block in layerwise]
            )
            for group in self._prefetcher.blocks:
                group.pin()
        if self._device_lock:
            rest.pin()
            self._groups.append(rest)
        rest.fetch()

    @contextlib.contextmanager
    def using_on_demand(self) -> Iterator[None]:
        """Puts the `on_demand` modules on the GPU for the length of the block."""
        assert self._on_demand is not None
        try:
            self._on_demand.fetch()
            yield
        finally:
            self._on_demand.drop()
            self._empty_cache()

    def load_block(self, block: int) -> None:
        """Call this before running each block. With layerwise offload it loads it, and prefetches the next."""
        if self._prefetcher:
            self._prefetcher.load_block(block)

    def acquire(self) -> bool:
        """Tries to put the weights on the GPU. Returns False while another stage holds the device lock."""
        self.wake()  # only an ingress that has restarted sends work to a sleeping stage
        if self._device_lock is None:
            return True
        if self._device_lock.should_yield():
            self.offload()
        was_held = self._device_lock.since is not None
        if self._device_lock.try_acquire() and not was_held:
            self.address_version += 1
            for group in self._groups:
                group.fetch()
        return self._device_lock.since is not None

    def offload(self) -> None:
        if self._device_lock is None:
            return
        for group in self._groups:
            group.drop()
        if self._prefetcher:
            self._prefetcher.keep_only([])
        self._free_all()
        self._device_lock.release()

    def sleep(self) -> None:
        """Moves all weights to host memory until `wake`."""
        self.asleep = True
        self.offload()
        if self._prefetcher:
            self._prefetcher.keep_only([])
        if self.device.type == "cuda":
            if self._sleep_buffer is None:
                self._sleep_buffer = DeviceBuffer(each for each in _tensors(self._modules).values() if each.is_cuda)
            self._sleep_buffer.offload()
        self._free_all()

    def wake(self) -> None:
        if self.asleep and self._sleep_buffer:
            self._sleep_buffer.restore()
            self.address_version += 1
        self.asleep = False

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """Returns every copy of a weight, on the host and the GPU. An update must be written to all of them."""
        groups = [*self._groups, *(self._prefetcher.blocks if self._prefetcher else ())]
        host_copies = [host_copy for group in groups if (host_copy := group.host_copy(tensor)) is not None]
        return host_copies + [tensor] * bool(tensor.untyped_storage().nbytes())

    def synchronize(self) -> None:
        """Waits until the GPU neither reads nor copies this stage's weights. Other stages' work may go on."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        if self._prefetcher and self._prefetcher.stream:
            self._prefetcher.stream.synchronize()

    def _free_all(self) -> None:
        for free in self.on_offload:
            free()
        self._empty_cache()

    def _empty_cache(self) -> None:
        """Returns freed memory to the driver, for the other stages on this GPU."""
        if self.device.type == "cuda":
            self.synchronize()
            release_cached_memory()
