"""BAGEL's and Lance's golden cases, and their stages in this process.

tests/golden/bagel and tests/golden/lance hold tiny random checkpoints in the released layouts, with what the authors'
code computes from them on a CPU in float32. `upstream` in each cases.json names the commit.
"""

import asyncio
import contextlib
import io
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.families import open_model
from stages.messages import ImageRequest, Latents, Sampling
from stages.mot.denoising import Denoising
from stages.mot.flow import size_of
from stages.sizes import Size
from stages.text_messages import ChatMessage, TextRequest
from tests.support.paths import GOLDEN

BAGEL, LANCE = GOLDEN / "bagel/checkpoint", GOLDEN / "lance/checkpoint"
GREEDY = Sampling(0)
AS_LANCES_AUTHORS = {"resize_mode": "crop", "frame_sampling": "reference"}


def case(family, name):
    stored = load_file(GOLDEN / family / "cases.safetensors")
    tensors = {key.partition(".")[2]: values for key, values in stored.items() if key.startswith(f"{name}.")}
    golden = SimpleNamespace(**json.loads((GOLDEN / family / "cases.json").read_text())[name], **tensors)
    if family == "lance" and any(key.startswith("input_") for key in tensors):
        golden.settings |= AS_LANCES_AUTHORS
    return golden


def max_difference(ours, theirs):
    ours, theirs = (np.array(each.tolist(), float).ravel() for each in (ours, theirs))
    assert ours.size == theirs.size
    return np.abs(ours - theirs).max()


@contextlib.contextmanager
def velocities():
    """Collects the guided velocity of each step."""
    seen, real = [], Denoising.velocity

    def noting(*args):
        seen.append((yield from real(*args)))
        return seen[-1]

    with mock.patch.object(Denoising, "velocity", noting):
        yield seen


class MotStages:
    """Runs a model's flows with no step loop. `latents` are the last that a stage gave."""

    def __init__(self, folder, **options):
        self.model = open_model(str(folder))
        self.stages = {}
        for spec in self.model.stages:
            own = {name: value for name, value in options.items() if name in (*spec.settings, "gpu", "enforce_eager")}
            self.stages[spec.name] = load_stage(spec, StageOptions(self.model.checkpoint, **own))

    async def stream(self, stage, message, by_reference=False):
        outputs = self.stages[stage].run_alone(message)
        self.stages[stage].rest()
        for output in outputs:
            if isinstance(output, Latents):
                self.latents = output.values
            yield output

    async def call(self, stage, message, by_reference=False):
        return [output async for output in self.stream(stage, message)][-1]

    def run(self, task, request):
        async def outputs():
            return [output async for output in task.flow(request, self)]

        task.check(request)
        return asyncio.run(outputs())

    def generate(self, prompt="a cat", size=None, source=None, *, seed=1, steps=4, lossless=False, **options):
        """The picture's pixels. `thought` is then what came with it."""
        task, sources = self.model.tasks["images"], () if source is None else (source,)
        size = Size(*size) if size else task.sizes.given(options).like(size_of(source))
        frame = task.sizes.frame(size)
        request = ImageRequest(prompt, frame, steps, 4.0, seed, GREEDY, sources, lossless=lossless, options=options)
        (picture,) = self.run(task, request)
        self.thought = picture.thought
        return np.asarray(Image.open(io.BytesIO(picture.data)))

    def generate_case(self, golden):
        """A golden case of a picture."""
        settings, source = dict(golden.settings), getattr(golden, "input_image", None)
        height, width = settings.pop("image_shapes", [settings.get(f"video_{side}") for side in ("height", "width")])
        return self.generate(golden.prompt, width and (width, height), source, seed=golden.seed, **settings)

    def ask(self, *parts, max_tokens=16, **options):
        """The answer's tokens and text."""
        request = TextRequest((ChatMessage("user", "", parts),), 0, GREEDY, max_tokens, options=options)
        deltas = self.run(self.model.tasks["text"], request)
        return [token for delta in deltas for token in delta.tokens], "".join(delta.text for delta in deltas)
