"""The page, and the routes under `/teach` that only it uses."""

import asyncio
import mimetypes
from collections.abc import Callable
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, Literal

import fastapi
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import TypeAdapter, ValidationError

from sril.data import decode
from sril.errors import SrilError, printable
from sril.learner.verdict import ENOUGH_PHOTOS, WEAK_BELOW
from sril.runtime.server.app import STATIC, Service
from sril.runtime.server.refusals import Refusal
from sril.teaching.editor import Editor
from sril.teaching.jobs import Jobs
from sril.teaching.review import Review, Reviewer
from sril.teaching.updates import KEY_PATTERN, UPDATE, Key

_PAGE = Path(__file__).with_name("page")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_SIDES = {"small": 240, "large": 960}
_CANDIDATES = 4
_SIMILAR = 3
_KEYS = TypeAdapter(list[Key])
KeyInPath = Annotated[str, fastapi.Path(pattern=KEY_PATTERN)]


class TeachingPage:
    """Adds itself to `service`, and so shares its guard and its limits."""

    def __init__(self, service: Service, editor: Editor) -> None:
        self._service, self._editor, self._store = service, editor, editor.store
        self._reviewer = Reviewer(editor)
        self.jobs = Jobs(editor, on_change=service.model.refresh)
        service.model.listeners.append(lambda: self.jobs.run(None, editor.catch_up))

        routes = APIRouter(prefix="/teach", include_in_schema=False)
        routes.get("/status")(self.status)
        routes.get("/catalogue")(self.catalogue)
        routes.get("/review")(self.review)
        routes.post("/updates", status_code=202)(self.start_update)
        routes.post("/similar")(self.similar)
        routes.post("/labels")(self.labels)
        routes.get("/photos")(self.photos_of_class)
        routes.post("/photos")(self.keep_photo)
        routes.get("/photos/{key}")(self.thumbnail)
        routes.get("/photos/{key}/candidates")(self.candidates)
        routes.delete("/photos/{key}", status_code=202)(self.discard_photo)
        service.app.include_router(routes)
        service.app.get("/", include_in_schema=False)(self.page)
        # Windows may call these plain text, which a browser refuses to run as a module.
        mimetypes.add_type("text/javascript", ".js")
        service.app.mount(f"{STATIC}/page", StaticFiles(directory=_PAGE))

    def page(self) -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _POLICY})

    def status(self) -> Any:
        """What the page polls. The rest is fetched only when this changes."""
        jobs = self.jobs.recent()  # First, so that the revision is no older than a finished job.
        catalogue, problem = self._editor.catalogue, self._service.model.problem
        return {
            "revision": catalogue.revision,
            "waiting": len(self._store.waiting(catalogue)),
            "activity": self.jobs.activity(),
            "jobs": [asdict(job) for job in jobs],
            "problem": problem and printable(f"the last good model is in use, since {problem}"),
        }

    def catalogue(self) -> Any:
        catalogue = self._editor.catalogue
        return {
            "name": printable(self._editor.model.name),
            "uploads": printable(self._store.folder),
            "revision": catalogue.revision,
            "classes": catalogue.classes,
            "history": catalogue.history,
            "undo_steps": catalogue.undo_steps,
            "weak_below": WEAK_BELOW,
            "enough_photos": ENOUGH_PHOTOS,
        }

    async def review(self) -> Review:
        return await asyncio.wrap_future(self.jobs.run("Sorting photos", self._reviewer.review))

    async def start_update(self, request: Request) -> Any:
        return {"id": self.jobs.start(await self._json(request, UPDATE)).id}

    async def labels(self, request: Request) -> Any:
        """The present label of each of these photos that is still there. Null if it is waiting."""
        keys, catalogue = await self._json(request, _KEYS), self._editor.catalogue
        waiting = await asyncio.to_thread(self._store.waiting, catalogue)
        return {
            key.hex(): catalogue.label_of(key)
            for key in map(bytes.fromhex, keys)
            if key in waiting or key in catalogue.photos
        }

    def photos_of_class(self, name: str) -> Any:
        photos = {
            k: each for k, each in self._editor.catalogue.photos.items() if each.label == name
        }
        keys = [key.hex() for key, each in photos.items() if each.path]
        return {"keys": keys, "without_file": len(photos) - len(keys)}

    async def keep_photo(self, request: Request) -> Any:
        async with self._service.intake.upload(request) as (content, name):
            await self._require_photo(content)
            key, is_new = await asyncio.to_thread(self._store.keep, content, name)
        return {"key": key.hex(), "label": self._editor.catalogue.label_of(key), "is_new": is_new}

    def discard_photo(self, key: KeyInPath) -> None:
        def discard() -> None:
            with self._editor.editing():
                self._store.discard({bytes.fromhex(key)}, self._editor.catalogue)

        self.jobs.run(None, discard)  # After any update that is teaching this very photo.

    async def thumbnail(
        self, key: KeyInPath, size: Literal["small", "large"] = "small"
    ) -> Response:
        def as_jpeg() -> bytes:
            decode.to_thumbnail(self._content(key), _SIDES[size]).save(file := BytesIO(), "JPEG")
            return file.getvalue()

        return Response(await self._in_decoding_thread(as_jpeg), media_type="image/jpeg")

    async def candidates(self, key: KeyInPath) -> Any:
        if (classifier := self._service.model.classifier) is None:
            return []
        content = await asyncio.to_thread(self._content, key)
        return (await self._service.classify(classifier, content, _CANDIDATES)).as_dict()["top"]

    async def similar(self, request: Request) -> Any:
        def nearest(content: bytes) -> Any:
            (prediction,) = self._editor.learner.predict([content], explain=True)
            keys = {each.path: key.hex() for key, each in self._editor.catalogue.photos.items()}
            return [
                {"key": each["path"] and keys.get(each["path"]), "label": each["label"]}
                for each in prediction.as_dict()["similar"][:_SIMILAR]
            ]

        async with self._service.intake.upload(request) as (content, _):
            await self._require_photo(content)
            return await asyncio.to_thread(nearest, content)

    def _content(self, key: str) -> bytes:
        if (content := self._store.read(bytes.fromhex(key), self._editor.catalogue)) is None:
            raise Refusal(404, "the photo's file is gone or has changed")
        return content

    async def _require_photo(self, content: bytes) -> None:
        most_pixels = self._service.intake.limits.pixels
        try:
            await self._in_decoding_thread(lambda: decode.to_thumbnail(content, 1, most_pixels))
        except SrilError as error:
            raise type(error)(f"the image {error}") from None

    async def _in_decoding_thread[Result](self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._service.decoding.submit(work))

    async def _json[Result](self, request: Request, shape: TypeAdapter[Result]) -> Result:
        """Through the intake, since FastAPI would read a body of any size."""
        async with self._service.intake.upload(request) as (content, _):
            try:
                return shape.validate_json(content)
            except ValidationError as error:
                raise RequestValidationError(error.errors()) from None
