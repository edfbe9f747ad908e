"""The routes: `/predict`, `/health`, `/metrics`, and the OpenAPI page at `/docs`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from sril.data.loading import decoding_pool
from sril.runtime import Classifier, Prediction
from sril.runtime.server.api_page import api_page
from sril.runtime.server.batching import Batcher
from sril.runtime.server.guard import Guard
from sril.runtime.server.intake import PHOTO_BODY, Intake, Limits
from sril.runtime.server.live_model import LiveModel
from sril.runtime.server.metrics import Measured, Metrics
from sril.runtime.server.refusals import answer_errors, documented, try_again
from sril.runtime.server.schemas import Answer, Health
from sril.version import __version__

STATIC = "/static"
"""The prefix of files that hold nothing of the model, and so need no token."""
_PAGES = {"/", "/docs", "/openapi.json"}


class Service:
    """The server's parts. `app` is an ASGI application, to which `--teach` adds routes."""

    def __init__(
        self, model: LiveModel, limits: Limits | None = None, token: str | None = None
    ) -> None:
        self.model, self.intake = model, Intake(limits or Limits())
        self._metrics = metrics = Metrics()
        self._batcher = Batcher(metrics.batch_photos.observe)
        self.decoding = decoding_pool()
        model.listeners.append(metrics.updates.inc)
        metrics.queue.set_function(lambda: self.intake.requests)
        metrics.stale.set_function(lambda: model.problem is not None)
        self.app = self._new_app(token)
        self._add_routes()

    def _new_app(self, token: str | None) -> FastAPI:
        @asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            with self.decoding, self.model.following():
                yield

        app = FastAPI(
            title="sril",
            summary="An image classifier that follows its updates.",
            version=__version__,
            lifespan=lifespan,
            docs=api_page(files_at=f"{STATIC}/docs"),
            # The guard checks the token. This only puts it in the schema, and a box on the page.
            dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        answer_errors(app)
        app.add_middleware(Guard, token=token, is_public=_is_public)
        app.add_middleware(Measured, metrics=self._metrics)
        return app

    def _add_routes(self) -> None:
        self.app.post(
            "/predict",
            response_model=Answer,
            responses=documented(400, 408, 413, 422, 503),
            openapi_extra=PHOTO_BODY,
        )(self.predict)
        self.app.get("/health", responses=documented())(self.health)
        self.app.get("/metrics", response_class=PlainTextResponse)(self.metrics)

    def open_at_docs(self) -> None:
        """Send a browser that asks for `/` to the OpenAPI page."""
        self.app.add_route("/", lambda _: RedirectResponse("docs"), include_in_schema=False)

    async def predict(
        self,
        request: Request,
        top: Annotated[int, Query(ge=1, description="How many candidates to list.")] = 5,
        task: Annotated[str | None, Query(description="For a model that works by task.")] = None,
    ) -> Any:
        """Classify one photo, sent as the body or as the form field `file`."""
        async with self.intake.upload(request) as upload:
            if (classifier := self.model.classifier) is None:
                raise try_again("the model has not been taught yet")
            prediction = await self.classify(classifier, upload.content, top, task)
        self._metrics.unknown.inc(bool(prediction.unknown))
        answer = {**prediction.as_dict(), "path": upload.name, "revision": classifier.revision}
        return JSONResponse(answer)

    async def classify(
        self, classifier: Classifier, photo: bytes, top: int, task: str | None = None
    ) -> Prediction:
        decoding = self.decoding.submit(classifier.decode, photo, self.intake.limits.pixels)
        pixels = await asyncio.wrap_future(decoding)
        return await self._batcher.predict(classifier, pixels, top, task)

    async def health(self) -> Health:
        """Which model is being served."""
        classifier, problem = self.model.classifier, self.model.problem
        if classifier is None:
            return Health(status="empty", revision=None, classes=[], tasks=[], problem=problem)
        return Health(
            status="stale" if problem else "ok",
            revision=classifier.revision,
            classes=classifier.classes,
            tasks=classifier.tasks,
            problem=problem,
        )

    async def metrics(self) -> Response:
        """Counts and times, for Prometheus."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _is_public(path: str) -> bool:
    return path in _PAGES or path.startswith(f"{STATIC}/")
