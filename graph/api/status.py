"""`/health`, `/v1/models` and `/v1/stages`."""

import time
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import JSONResponse

from graph.api.order import is_served
from graph.driver import Driver

router = APIRouter()
STARTED = int(time.time())


def _driver(http: Request, model: str | None = None) -> Driver:
    driver: Driver = http.app.state.driver
    if not is_served(model, driver):
        raise HTTPException(404, f"model: this server has only {driver.name!r}, got {model!r}")
    return driver


@router.get("/health")
async def health(http: Request, model: str | None = None) -> JSONResponse:
    down = [stage for stage, replicas in (await _driver(http, model).survey()).items() if not replicas]
    return JSONResponse({"status": "unhealthy", "stages": down}, 503) if down else JSONResponse({"status": "healthy"})


@router.get("/v1/models")
async def models(http: Request) -> dict[str, Any]:
    return {"object": "list", "data": [await model_card(http, _driver(http).name)]}


@router.get("/v1/models/{model:path}")
async def model_card(http: Request, model: str) -> dict[str, Any]:
    driver = _driver(http, model)
    card = {"id": driver.name, "object": "model", "created": STARTED, "owned_by": "stagegraph"}
    return {**card, "root": driver.name, "permission": [], "description": driver.model.about}


@router.get("/v1/stages")
async def stages(http: Request) -> dict[str, Any]:
    driver = _driver(http)
    rows = [
        {
            "model": driver.name,
            "name": name,
            "running": sum(replica.running for replica in replicas),
            "queued": sum(replica.queued for replica in replicas),
            "replicas": [
                {"pid": replica.pid, "node": replica.node, "device": replica.device}
                | ({"rank_pids": replica.rank_pids} if replica.rank_pids else {})
                for replica in replicas
            ],
        }
        for name, replicas in (await driver.survey()).items()
    ]
    return {"data": rows}
