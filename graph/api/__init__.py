"""The OpenAI-compatible API, over any links to the stages."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

from fastapi import FastAPI

from graph.api import (
    access,
    admin,
    chat,
    description,
    draining,
    errors,
    images,
    limits,
    origins,
    playground,
    results,
    rollouts,
    sound,
    speech,
    speech_socket,
    status,
    storage,
    telemetry,
    videos,
    voices,
)
from graph.api.catalog import Catalog
from graph.api.memory_budget import MemoryBudget
from graph.api.socket_connection import Connections
from graph.api.storage import Storage
from graph.api.store_health import StoreHealth
from graph.api.video_jobs import VideoJobs
from graph.api.video_store import VideoStore
from graph.api.voice_store import VoiceStore
from graph.config import Config
from graph.driver import Link
from graph.lineup import Lineup
from graph.plan import Plan


def create_app(lineup: Lineup, links: Mapping[str, Link], config: Config, plans: Sequence[Plan] = ()) -> FastAPI:
    app = FastAPI(title="stagegraph", docs_url=None, redoc_url=None, lifespan=_living)
    app.state.catalog, app.state.config, app.state.plans = Catalog(lineup, links, config), config, plans
    app.state.storage, app.state.voices = Storage(config, lineup), VoiceStore(config.voices_dir, config.api_keys)
    app.state.store_health = StoreHealth(app.state.storage)
    app.state.videos, app.state.video_jobs = VideoStore(app.state.storage), VideoJobs(app.state)
    app.state.decode_budget = MemoryBudget(config.max_decode_mb * 2**20)
    app.state.sockets = Connections()
    if "speech" not in lineup.missing:
        sound.preload()
    errors.install(app)
    description.install(app)
    for routes in (images, rollouts, videos, chat, speech, speech_socket, voices, results, status):
        app.include_router(routes.router)
    admin.install(app, plans)
    storage.install(app)
    for part in (
        playground,
        limits,
        access,
        draining,
        origins,
        telemetry,
    ):  # of their middleware, the last sees a request first
        part.install(app)
    return app


@contextlib.asynccontextmanager
async def _living(app: FastAPI) -> AsyncIterator[None]:
    storage.report_orphans("voices", await asyncio.to_thread(app.state.voices.orphans))
    app.state.drain.job_workers = [asyncio.create_task(app.state.video_jobs.work())]
    tasks = [*app.state.drain.job_workers, asyncio.create_task(app.state.storage.keep_tidy())]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        app.state.storage.close()
