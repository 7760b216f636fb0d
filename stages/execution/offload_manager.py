"""When a stage's weights are on its device: always, while it has work, or a block at a time."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from stages.contract import StageOptions
from stages.execution.offload import DeviceBuffer, DeviceLock, LayerPrefetcher, PinnedWeights


def _tensors(modules: Sequence[nn.Module]) -> dict[int, Tensor]:
    return {id(each): each for module in modules for each in itertools.chain(module.parameters(), module.buffers())}


class OffloadManager:
    def __init__(self, options: StageOptions, device: torch.device) -> None:
        self.options, self.device = options, device
        # Loaded on the host and moved later, because the card may be too small for the model as it is stored.
        self.deferred = bool(options.quantization or options.enable_cpu_offload or options.enable_layerwise_offload)
        self.unsettled: list[nn.Module] = []
        self.rare: list[nn.Module] = []  # few requests use these, so they stay in host memory
        self.moves = 0  # how often the weights have changed address, which outdates CUDA graphs
        self._bundles: list[PinnedWeights] = []
        self._rare: PinnedWeights | None = None
        self._conveyor: LayerPrefetcher | None = None
        self._turn: DeviceLock | None = None
        self._berth: DeviceBuffer | None = None
        self.asleep = False
        if options.enable_cpu_offload:
            self._turn = DeviceLock(
                str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
            )

    def settle(self, blocks: Sequence[nn.Module] = ()) -> None:
        """Moves what has been loaded, once it is fused and quantised. `blocks` may come one at a time."""
        modules, self.unsettled = self.unsettled, []
        if modules:
            self._hand_back()  # what loading used, before waiting for the card
        while not self.claim():
            time.sleep(0.05)
        if self.rare and self._rare is None:
            self._rare = PinnedWeights(_tensors([module.cpu() for module in self.rare]).values(), self.device)
            self._rare.pin()
            self._hand_back()
        if not modules:
            return
        conveyed = blocks if self.options.enable_layerwise_offload else ()
        skipped = _tensors([*conveyed, *self.rare])
        rest = PinnedWeights((each for key, each in _tensors(modules).items() if key not in skipped), self.device)
        if conveyed:
            self._conveyor = LayerPrefetcher(
                [PinnedWeights(_tensors([block]).values(), self.device) for block in conveyed]
            )
            for bundle in self._conveyor.blocks:
                bundle.pin()
        if self._turn:
            rest.pin()
            self._bundles.append(rest)
        rest.fetch()

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Has the `rare` modules on the device for a while."""
        assert self._rare is not None
        try:
            self._rare.fetch()
            yield
        finally:
            self._rare.drop()
            self._hand_back()

    def bring(self, block: int) -> None:
        """Call before running each of the blocks."""
        if self._conveyor:
            self._conveyor.bring(block)

    def claim(self) -> bool:
        """Whether the weights are on the device. They cannot be while another stage has the card."""
        self.rouse()  # work that reaches a sleeping stage comes from an ingress that has restarted
        if self._turn is None:
            return True
        if self._turn.is_over():
            self.offload()
        had_it = self._turn.since is not None
        if self._turn.take() and not had_it:
            self.moves += 1
            for bundle in self._bundles:
                bundle.fetch()
        return self._turn.since is not None

    def offload(self) -> None:
        if self._turn is None:
            return
        for bundle in self._bundles:
            bundle.drop()
        if self._conveyor:
            self._conveyor.keep([])
        self._hand_back()
        self._turn.give()

    def sleep(self, *modules: nn.Module) -> None:
        """Takes all weights off the card, until `rouse`."""
        self.asleep = True
        self.offload()
        if self._conveyor:
            self._conveyor.keep([])
        if self.device.type == "cuda":
            self._berth = self._berth or DeviceBuffer(_tensors(modules).values())
            self._berth.leave()
        self._hand_back()

    def rouse(self) -> None:
        if self.asleep and self._berth:
            self._berth.come_back()
            self.moves += 1
        self.asleep = False

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """Every place that holds this weight now, which a change must reach."""
        bundles = [*self._bundles, *(self._conveyor.blocks if self._conveyor else ())]
        twins = [twin for bundle in bundles if (twin := bundle.twin(tensor)) is not None]
        return twins + [tensor] * bool(tensor.untyped_storage().nbytes())

    def _hand_back(self) -> None:
        """Gives freed memory to the other stages on the card."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
