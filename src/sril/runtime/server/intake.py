"""Taking a photo from a request, into memory and within the limits."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from sril.runtime.server.refusals import Refusal, try_again

_MEGABYTE = 10**6
_FULL_BODIES_HELD = 8
_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": _BINARY}, "required": ["file"]}
PHOTO_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": _FORM},
            "application/octet-stream": {"schema": _BINARY},
        },
    }
}
"""What `Intake` reads, for a route's `openapi_extra`."""


@dataclass(frozen=True)
class Limits:
    megabytes: int = 32
    """Of one request's body."""
    megapixels: int = 64
    queue: int = 256
    """Photos that are arriving, waiting or being classified."""
    upload_seconds: float = 60

    @property
    def pixels(self) -> int:
        return self.megapixels * 10**6


class Upload(NamedTuple):
    content: bytes
    name: str | None = None
    """The file's name in a form. It is only ever repeated back, never opened."""


class Intake:
    """Counts the requests and bytes that the server holds. Only the event loop uses it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = 0
        self._bytes = 0

    @asynccontextmanager
    async def upload(self, request: Request) -> AsyncIterator[Upload]:
        """The request's body or form file, which has a place in the queue until the block ends."""
        self._require_small(int(request.headers.get("content-length", 0)))
        if self.requests >= self.limits.queue:
            raise try_again(f"the queue of {self.limits.queue:,} is full")
        received = 0

        async def counted_chunks() -> AsyncGenerator[bytes]:
            nonlocal received
            async for chunk in request.stream():
                received += len(chunk)
                self._bytes += len(chunk)
                self._require_small(received)
                if self._bytes > _FULL_BODIES_HELD * self.limits.megabytes * _MEGABYTE:
                    raise try_again("the queue holds too many large photos")
                yield chunk

        self.requests += 1
        try:
            yield await self._read(request, counted_chunks())
        finally:
            self.requests -= 1
            self._bytes -= received

    async def _read(self, request: Request, chunks: AsyncGenerator[bytes]) -> Upload:
        seconds = self.limits.upload_seconds
        try:
            async with asyncio.timeout(seconds):
                if request.headers.get("content-type", "").lower().startswith("multipart/"):
                    return await self._from_form(request, chunks)
                content = b"".join([chunk async for chunk in chunks])
        except TimeoutError:
            raise Refusal(408, f"the body took over {seconds:g} seconds to arrive") from None
        if not content:
            raise Refusal(400, "send a photo as the body, or as the form field 'file'")
        return Upload(content)

    async def _from_form(self, request: Request, chunks: AsyncGenerator[bytes]) -> Upload:
        parser = MultiPartParser(request.headers, chunks, max_files=1, max_fields=16)
        parser.spool_max_size = self.limits.megabytes * _MEGABYTE  # So it never reaches the disk.
        try:
            form = await parser.parse()
        except MultiPartException as error:
            raise Refusal(400, f"the form cannot be read: {error.message}") from None
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise Refusal(400, "the form needs a photo file in the field 'file'")
            return Upload(await file.read(), file.filename or None)
        finally:
            await form.close()

    def _require_small(self, size: int) -> None:
        if size > self.limits.megabytes * _MEGABYTE:
            raise Refusal(413, f"the body is larger than {self.limits.megabytes} MB; shrink it")
