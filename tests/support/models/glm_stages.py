"""GLM-Image's stages in this process, for tests that need no server."""

import io

from PIL import Image

from stages.cache_config import CacheConfig
from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.families import open_model
from stages.messages import DecodeRequest, ImageRequest, Sampling
from stages.models.glm_image.flow import ar2diffusion
from stages.sizes import Frame, Size

GREEDY = Sampling(0)


def request(prompt="a cat", width=64, height=64, *, steps=3, guidance=1.5, seed=1, sampling=GREEDY, **more):
    return ImageRequest(
        prompt, Frame(Size(width, height), Size(width, height)), steps, guidance, seed, sampling, **more
    )


def cache_options(**config):
    return {"cache_backend": "cache_dit", "cache_config": CacheConfig(**config)}


class GlmStages:
    def __init__(self, folder, *, dummy=False, **options):
        model = open_model(folder and str(folder), dummy=dummy)
        self.options = StageOptions(model.checkpoint, **options)
        self.ar, self.dit, self.vae = (load_stage(spec, self.options) for spec in model.stages)

    def prior(self, message):
        """The denoiser's message."""
        tokens = self.ar.run_alone(message)[0]
        self.ar.rest()
        return ar2diffusion(tokens, message)

    def generate(self, message):
        latents = self.dit.run_alone(self.prior(message))[-1]
        self.dit.rest()
        picture = self.vae.run_alone(DecodeRequest(latents, message.frame, message.encoding))[0]
        self.vae.rest()
        return Image.open(io.BytesIO(picture.data))


def run_together(stage, messages, rng):
    """Steps the messages' jobs in a random order, and returns them finished."""
    jobs = [stage.open(message) for message in messages]
    for job in jobs:
        stage.start(job)
    while waiting := [job for job in jobs if job.done < job.total]:
        stage.step(rng.sample(waiting, rng.randint(1, min(len(waiting), stage.max_batch))))
    for job in jobs:
        stage.release(job)
    return jobs
