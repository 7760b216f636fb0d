"""The OpenAI-compatible API, over any links to the stages."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

from fastapi import FastAPI

from graph.api import openapi, status
from graph.api.audio import speech, speech_socket, voices
from graph.api.audio.socket_connection import Connections
from graph.api.chat import routes as chat
from graph.api.common import errors
from graph.api.images import results
from graph.api.images import routes as images
from graph.api.middleware import address, auth, draining, limits, origins, telemetry
from graph.api.playground import routes as playground
from graph.api.rl import rollouts, weights
from graph.api.videos import routes as videos
from graph.api.videos.job_runner import VideoJobs
from graph.config.schema import Config
from graph.deploy.plan import Plan
from graph.media import audio_files
from graph.media.memory_budget import MemoryBudget
from graph.runtime.catalog import Catalog
from graph.runtime.driver import StageHandle
from graph.runtime.served_models import ServedModels
from graph.storage import service
from graph.storage.health import StoreHealth
from graph.storage.service import Storage
from graph.storage.video_store import VideoStore
from graph.storage.voice_store import VoiceStore


def create_app(
    served: ServedModels,
    links: Mapping[str, StageHandle],
    config: Config,
    plans: Sequence[Plan] = (),
    instance: str | None = None,
) -> FastAPI:
    """`instance` is a name that only the replicas of this server have."""
    app = FastAPI(title="stagegraph", docs_url=None, redoc_url=None, lifespan=_living)
    app.state.catalog, app.state.config, app.state.plans = Catalog(served, links, config), config, plans
    job_models = {name: model.checkpoint for name, model in served.models.items() if model.video}
    app.state.storage = Storage(config, job_models, instance)
    app.state.voices = VoiceStore(config.voices_dir, config.api_keys)
    app.state.store_health = StoreHealth(app.state.storage)
    app.state.videos, app.state.video_jobs = VideoStore(app.state.storage), VideoJobs(app.state)
    app.state.decode_budget = MemoryBudget(config.max_decode_mb * 2**20)
    app.state.sockets = Connections()
    if "speech" not in served.missing:
        audio_files.preload()
    errors.install(app)
    openapi.install(app)
    for routes in (images, rollouts, videos, chat, speech, speech_socket, voices, results, status):
        app.include_router(routes.router)
    weights.install(app, plans)
    address.install(app)
    for part in (
        playground,
        limits,
        auth,
        draining,
        origins,
        telemetry,
    ):  # of their middleware, the last sees a request first
        part.install(app)
    return app


@contextlib.asynccontextmanager
async def _living(app: FastAPI) -> AsyncIterator[None]:
    service.report_orphans("voices", await asyncio.to_thread(app.state.voices.orphans))
    app.state.drain.job_workers = [asyncio.create_task(app.state.video_jobs.work())]
    tasks = [*app.state.drain.job_workers, asyncio.create_task(app.state.storage.sweep_forever())]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        app.state.storage.close()
