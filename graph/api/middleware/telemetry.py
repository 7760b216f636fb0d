"""Request ids, the line that each request leaves in the log, and `/metrics`."""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graph.runtime.driver import Driver
from stages.core.metrics import SECONDS

HEADER = "x-request-id"
POLLED = ("/health", "/metrics", "/v1/stages")
router = APIRouter()
log = logging.getLogger("ray.serve")


class HttpMetrics:
    """What this ingress has answered."""

    def __init__(self) -> None:
        self.name, self.registry = uuid.uuid4().hex[:8], CollectorRegistry()
        self.server_gives_ids = False  # whether the server puts a request's id in its reply and in every log line
        self.requests = Counter("stagegraph_requests", "HTTP requests", ["route", "status"], registry=self.registry)
        self.seconds = Histogram(
            "stagegraph_request_seconds", "To the end of the reply", ["route"], buckets=SECONDS, registry=self.registry
        )


def install(app: FastAPI) -> None:
    app.state.traffic = HttpMetrics()
    app.include_router(router)
    app.add_middleware(MetricsMiddleware, traffic=app.state.traffic)


class MetricsMiddleware:
    """It records a route's pattern, and nothing that the client wrote but its request id."""

    def __init__(self, app: ASGIApp, traffic: HttpMetrics) -> None:
        self.app, self.traffic = app, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        began, status = time.monotonic(), 499  # the client left
        own_id = "" if self.traffic.server_gives_ids else Headers(scope=scope).get(HEADER) or str(uuid.uuid4())
        scope["request_id"] = own_id or Headers(scope=scope).get(HEADER)

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if own_id:
                    MutableHeaders(scope=message)[HEADER] = own_id
            await send(message)

        try:
            await self.app(scope, receive, sending)
        except Exception:
            status = 500
            raise
        finally:
            route, seconds = getattr(scope.get("route"), "path", "other"), time.monotonic() - began
            if route not in POLLED:
                self.traffic.requests.labels(route, status).inc()
                self.traffic.seconds.labels(route).observe(seconds)
                log.info("%s%s %d in %.3f s", own_id and f"{own_id!r} ", route, status, seconds)


@dataclass
class MergedMetrics:
    """Families of one name are joined, as Prometheus requires."""

    parts: Iterable[tuple[dict[str, str], Iterable[Metric]]]  # each with the labels to add

    def collect(self) -> Iterator[Metric]:
        joined: dict[str, Metric] = {}
        for labels, families in self.parts:
            for family in families:
                whole = joined.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                samples = (each for each in family.samples if not each.name.endswith("_created"))
                whole.samples += (each._replace(labels=labels | each.labels) for each in samples)
        yield from joined.values()


async def _of_stage(driver: Driver, stage: str) -> list[tuple[dict[str, str], Iterable[Metric]]]:
    handle, labels = driver.handles[stage], {"model": driver.name, "stage": stage}
    states, replicas = await asyncio.gather(handle.replicas(), handle.metrics())
    counts = [
        GaugeMetricFamily("stagegraph_replicas", "Replicas that can serve", len(states)),
        GaugeMetricFamily("stagegraph_running_calls", "Calls that have begun", sum(each.running for each in states)),
        GaugeMetricFamily("stagegraph_queued_calls", "Calls waiting on a replica", sum(each.queued for each in states)),
    ]
    return [(labels, counts), *((labels | {"replica": name}, families) for name, families in replicas)]


@router.get("/metrics", response_class=Response)
async def metrics(http: Request) -> Response:
    drivers, traffic = http.app.state.runtime.catalog.drivers, http.app.state.traffic
    stages = await asyncio.gather(*(_of_stage(driver, stage) for driver in drivers for stage in driver.stages))
    page = MergedMetrics(
        [({"ingress": traffic.name}, traffic.registry.collect()), *(part for each in stages for part in each)]
    )
    return Response(await asyncio.to_thread(generate_latest, page), media_type=CONTENT_TYPE_PLAIN_0_0_4)
