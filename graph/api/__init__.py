"""The OpenAI-compatible API, over any driver."""

from fastapi import FastAPI

from graph.api import chat, errors, images, results, status
from graph.config import Config
from graph.driver import Driver


def create_app(driver: Driver, config: Config) -> FastAPI:
    app = FastAPI(title="stagegraph", docs_url=None, redoc_url=None)
    app.state.driver, app.state.config, app.state.results = driver, config, results.ResultStore()
    errors.install(app)
    for routes in (images, chat, results, status):
        app.include_router(routes.router)
    return app
