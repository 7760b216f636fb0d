"""Where a torch stage runs: its device and precision, its weights, and its compiled functions."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stages.checkpoint import refuse_scales
from stages.contract import StageOptions
from stages.errors import BadSetup
from stages.execution import compile_cache, streams
from stages.execution.cuda_check import require_cuda
from stages.execution.fusion import replace_layer
from stages.execution.offload_manager import OffloadManager
from stages.execution.quantize import QuantizedLinear

# Regular expressions and their replacements, applied in order.
Renames = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]


def checkpoint_key(name: str, renames: Renames) -> str:
    """Returns the name under which a checkpoint stores a module's weight."""
    return functools.reduce(lambda text, rule: re.sub(rule[0], rule[1], text), renames, name)


def read_weights(file: Path) -> dict[str, Tensor]:
    """Memory-maps a weights file, so that only the tensors that are used are read."""
    return torch.load(file, "cpu", weights_only=True, mmap=True) if file.suffix == ".pth" else load_file(file)


def _empty_weights() -> Any:
    """Within this, new parameters are on the meta device."""
    from accelerate import init_empty_weights  # slow to import, and a stage may load no model through it

    return init_empty_weights(include_buffers=False)


def empty_model(kind: Any, folder: Path) -> Any:
    """A diffusers or transformers model at the sizes of the folder's config, with its parameters on the meta device."""
    with _empty_weights():
        if hasattr(kind, "config_class"):
            return kind(kind.config_class.from_pretrained(folder))
        return kind.from_config(kind.load_config(folder))


class Runtime:
    """A stage's device and dtype, with the means to load, quantise and compile its modules as the options ask."""

    def __init__(self, options: StageOptions) -> None:
        self.options, self.checkpoint = options, options.checkpoint
        self.gpu = options.gpu
        if self.gpu:
            require_cuda()
            compile_cache.use_folder(torch.cuda.get_device_name())
            if options.colocated:  # a stage is built on the thread that will run its steps
                streams.use_own_stream()
        self.device = torch.device("cuda" if self.gpu else "cpu")
        self.dtype = torch.bfloat16 if self.gpu else torch.float32
        self.optimized = self.gpu and not options.enforce_eager
        self.may_compile = True  # false after warm-up, when a shape with no compiled code runs eagerly
        if options.quantization == "fp8" and self.gpu and torch.cuda.get_device_capability() < (8, 9):
            raise BadSetup(f"quantization: {torch.cuda.get_device_name()} has no fp8; use int8")
        self.weights = OffloadManager(options, self.device)

    def load(self, kind: Any, part: str) -> Any:
        """Loads a diffusers or transformers model class from one folder of the checkpoint, frozen.

        With offloading or quantisation it stays in host memory until `weights.move_to_device`, which warm-up calls.
        """
        checkpoint, part = self.checkpoint.locate(part)
        folder = checkpoint.path(part, weights=not checkpoint.dummy)
        if checkpoint.dummy:
            self._init_random(module := empty_model(kind, folder))
        else:
            # By default, transformers may fetch kernels from the hub and run them in place of its own layers.
            own: dict[str, Any] = {"use_kernels": False} if hasattr(kind, "config_class") else {}
            own["variant"] = checkpoint.variant_of(part)
            checkpoint.check_indexes(part)
            module, found = kind.from_pretrained(
                folder, dtype=self.dtype, use_safetensors=True, output_loading_info=True, **own
            )
            refuse_scales(folder, found["unexpected_keys"])
            if missing := sorted(found["missing_keys"]):  # the libraries would initialise them at random
                raise BadSetup(f"model: {folder} lacks {len(missing)} weights, such as {missing[0]}")
        return self._place(module)

    def load_converted(self, kind: Any, part: str, convert: Callable[[], nn.Module]) -> Any:
        """Like `load`, for a part whose config is the checkpoint's, and whose weights `convert` reads from a file."""
        if self.checkpoint.dummy:
            self._init_random(module := empty_model(kind, self.checkpoint.path(part)))
            return self._place(module)
        return self._place(convert())

    def load_module(self, build: Callable[[], nn.Module], part: str, prefix: str) -> Any:
        """Like `load`, for a module that `build` makes. Its keys in the checkpoint begin with `prefix`."""
        folder = self.checkpoint.path(part, weights=not self.checkpoint.dummy)
        return self._load_state(build, folder, lambda: sorted(folder.glob("model*.safetensors")), [("^", prefix)])

    def load_single_file(self, build: Callable[[], nn.Module], file: str, renames: Renames) -> Any:
        """Like `load_module`, from one file in its original layout. `renames` map the module's keys to the file's."""
        return self._load_state(build, self.checkpoint.path(file), lambda: [self.checkpoint.file(file)], renames)

    def _load_state(
        self, build: Callable[[], nn.Module], place: Path, files: Callable[[], list[Path]], renames: Renames
    ) -> nn.Module:
        with _empty_weights():
            module = build()
        if self.checkpoint.dummy:
            self._init_random(module)
            return self._place(module)
        stored = {name: values for file in files() for name, values in read_weights(file).items()}
        found, wrong = {}, []
        for name, empty in module.state_dict().items():
            key = checkpoint_key(name, renames)
            # Axes of size one may differ: a linear layer is a convolution with a kernel of one.
            if key in stored and stored[key].squeeze().shape == empty.squeeze().shape:
                found[name] = stored[key].to(self.dtype).reshape(empty.shape)
            else:
                wrong.append(key)
        if wrong:
            raise BadSetup(f"model: {place} lacks {len(wrong)} weights at its config's sizes, such as {wrong[0]}")
        module.load_state_dict(found, assign=True)
        return self._place(module)

    def _place(self, module: nn.Module) -> nn.Module:
        self.weights.add(module)
        return module.eval().requires_grad_(False)

    def quantize(self, parent: nn.Module, *names: str, quantize_inputs: bool = False) -> None:
        """Replaces these linear layers with 8-bit ones, if the `quantization` option is set."""
        for name in names if (kind := self.options.quantization) else ():
            layer: Any = parent.get_submodule(name)
            options = {"quantize_inputs": quantize_inputs, "resident": self.weights.resident}
            replace_layer(parent, name, QuantizedLinear(layer, str(kind), self.device, **options))

    def _init_random(self, model: nn.Module) -> None:
        """Fills in seeded dummy weights that keep activations near unit size, so that timings are realistic."""
        generator = torch.Generator(self.device).manual_seed(0)
        for module in model.modules():
            for name, empty in module.named_parameters(recurse=False):
                values = torch.randn(empty.shape, generator=generator, device=self.device, dtype=self.dtype)
                if empty.ndim == 1:
                    values.mul_(0.05).add_(name == "weight")
                elif not isinstance(module, nn.Embedding):
                    values.mul_(empty.shape[1:].numel() ** -0.5)
                setattr(module, name, nn.Parameter(values.cpu() if self.weights.deferred else values))

    def compile(self, function: Callable[..., Any], *, rows: int, backend: Any = "inductor") -> Callable[..., Any]:
        """Applies torch.compile on a GPU, with the first axis of the first `rows` arguments marked dynamic."""
        if not self.optimized:
            return function
        # Inductor autotunes reductions by default, so two replicas could round differently.
        settings: Any = {"deterministic": self.options.deterministic}
        compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=settings)
        compiled_or_eager = torch._dynamo.run(function)  # `set_stance` would do this for the whole process

        def call(*args: Any, **kwargs: Any) -> Any:
            for tensor in args[:rows]:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            if not self.may_compile:
                return compiled_or_eager(*args, **kwargs)
            with compile_cache.keyed_for(function, (*args, *kwargs.values())):
                return compiled(*args, **kwargs)

        return call

    @contextlib.contextmanager
    def without_compiling(self) -> Iterator[None]:
        before, self.may_compile = self.may_compile, False
        try:
            yield
        finally:
            self.may_compile = before

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def synchronize(self) -> None:
        if self.gpu:
            torch.cuda.current_stream().synchronize()
