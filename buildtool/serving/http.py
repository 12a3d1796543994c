"""What every route does around its own work: the key, the body's limits, errors, metrics, and clients that leave."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import orjson
import pydantic
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from buildtool.errors import Error, OutOfMemoryError
from buildtool.messages import byte_count
from buildtool.serving import metrics
from buildtool.serving.settings import Settings

if TYPE_CHECKING:
    from buildtool.serving.packages import Packages, Served

T = TypeVar("T")
B = TypeVar("B", bound="Body")

_BODY_SECONDS = 60
_LARGEST_INLINE = 16_384  # bytes of a body. The work on a larger one would hold up the event loop
_LEFT = 499
_log = logging.getLogger("buildtool")


class Refusal(Error):
    def __init__(self, status: int, message: str, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code = status, parameter, code


class Body(pydantic.BaseModel):
    """An unknown field is refused, and nothing is converted. A null is as good as no field."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def parsed(kind: type[B], content: bytes | memoryview) -> B:
    try:
        return kind.model_validate(orjson.loads(content))
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    except pydantic.ValidationError as error:
        fault = error.errors(include_input=False)[0]
        # The path of a union's member holds the name of a type.
        path = [str(part) for part in fault["loc"] if "[" not in str(part) and part not in ("str", "int")]
        name, cause = ".".join(path)[:200] or "the body", fault["msg"].removeprefix("Value error, ")
        cause = "this parameter is not supported" if fault["type"] == "extra_forbidden" else cause
        raise Refusal(422, f"{name}: {cause[0].lower()}{cause[1:]}", name) from None


def json_response(content: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, media_type="application/json")


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Error):
        return Refusal(503 if isinstance(error, OutOfMemoryError) else 400, str(error))
    _log.error("a request failed", exc_info=error)
    return Refusal(500, f"the server failed with {type(error).__name__}; its log has the rest")


class Call:
    """One request. What it holds is released once its answer has been sent, or its client has left."""

    def __init__(self, request: Request, packages: Packages, limit: int) -> None:
        self.request, self.packages, self.stack = request, packages, contextlib.AsyncExitStack()
        self.body, self.model_name, self.limit = b"", "", limit

    def admit(self, name: str) -> Served:
        slot = self.packages[name]
        self.model_name = name
        return self.stack.enter_context(slot.admitted())

    async def computed(self, function: Callable[..., T], *arguments: Any, is_large: bool = False) -> T:
        if is_large or len(self.body) > _LARGEST_INLINE:
            return await asyncio.to_thread(function, *arguments)
        return function(*arguments)

    async def read(self) -> None:
        headers, chunks, size = self.request.headers, [], 0
        too_large = f"the body is larger than this server's limit of {byte_count(self.limit)} (--max-body)"
        if int(headers.get("content-length", 0)) > self.limit:
            raise Refusal(413, too_large)
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in self.request.stream():
                    if (size := size + len(chunk)) > self.limit:
                        raise Refusal(413, too_large)
                    chunks.append(chunk)
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive in {_BODY_SECONDS} seconds") from None
        self.body = b"".join(chunks)
        if (encoding := headers.get("content-encoding", "identity").lower()) not in ("identity", "gzip", "deflate"):
            raise Refusal(415, f"the content encoding '{encoding[:40]}' is not supported; use gzip or deflate")
        if encoding != "identity":
            try:
                inflate = zlib.decompressobj(zlib.MAX_WBITS + 32).decompress  # which reads either header
                self.body = await self.computed(inflate, self.body, self.limit + 1, is_large=True)
            except zlib.error as error:
                raise Refusal(400, f"the body is not in {encoding}: {error}") from None
            if len(self.body) > self.limit:
                raise Refusal(413, too_large)


class Events(Response):
    """Server-sent events."""

    def __init__(self, events: AsyncIterator[bytes]) -> None:
        self._events, self.status_code = events, 200

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for event in self._events:
            await send({"type": "http.response.body", "body": b"data: " + event + b"\n\n", "more_body": True})
        await send({"type": "http.response.body"})


@dataclass(frozen=True)
class Endpoint:
    path: str
    handle: Callable[[Call], Awaitable[Response]]
    method: str = "POST"
    is_open: bool = False  # needs no key, since an orchestrator's probes have none
    takes_tensors: bool = False


class Handler:
    """An endpoint as an ASGI application."""

    def __init__(
        self, endpoint: Endpoint, refuse: Callable[[Exception], Response], packages: Packages, settings: Settings
    ) -> None:
        self._endpoint, self._refuse, self._packages = endpoint, refuse, packages
        self._key = None if endpoint.is_open or not settings.api_key else settings.api_key.encode()
        self._limit = settings.max_tensor_body if endpoint.takes_tensors else settings.max_text_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, start, status = Call(Request(scope, receive), self._packages, self._limit), time.perf_counter(), _LEFT
        async with call.stack:
            try:
                try:
                    self._require_key(call.request)
                    await call.read()
                    await call.stack.enter_async_context(_until_client_leaves(receive))
                    response = await self._endpoint.handle(call)
                except ClientDisconnect:
                    return
                except Exception as error:
                    response = self._refuse(error)
                    response.headers.update(_HEADERS.get(response.status_code, {}))
                seconds = time.perf_counter() - start
                await response(scope, receive, send)
                status = response.status_code
                metrics.seconds.labels(self._endpoint.path, call.model_name).observe(seconds)
            finally:
                metrics.requests.labels(self._endpoint.path, call.model_name, status).inc()

    def _require_key(self, request: Request) -> None:
        if self._key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(given.strip().encode("latin-1"), self._key) or scheme.lower() != "bearer":
                raise Refusal(401, "this server needs its key, as 'Authorization: Bearer KEY'", code="invalid_api_key")


_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


@contextlib.asynccontextmanager
async def _until_client_leaves(receive: Receive) -> AsyncIterator[None]:
    """After the body, the only message that can come says that the connection has closed."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline:

            async def watch() -> None:
                await receive()
                deadline.reschedule(0)

            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
