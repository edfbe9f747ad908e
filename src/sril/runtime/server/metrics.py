"""What the server has done, in Prometheus's format."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Metrics:
    """No metric carries a class's name, or anything else that a client chose."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "sril_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "sril_request_seconds", "Time to answer a request.", ["route"], registry=registry
        )
        self.batch_photos = Histogram(
            "sril_batch_photos",
            "Photos in each batch.",
            buckets=(1, 2, 4, 8, 16, 32),
            registry=registry,
        )
        self.unknown = Counter("sril_unknown_photos", "Photos flagged unknown.", registry=registry)
        self.queue = Gauge("sril_queue_photos", "Photos in the queue.", registry=registry)
        self.updates = Counter("sril_model_updates", "Updates picked up.", registry=registry)
        self.stale = Gauge(
            "sril_model_stale", "1 while the latest update cannot be opened.", registry=registry
        )


class Measured:
    """ASGI middleware that counts and times each request, by its route's pattern."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
