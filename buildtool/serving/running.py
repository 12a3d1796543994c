"""Puts the server together, and runs it until a signal."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httptools  # noqa: F401 (uvicorn imports these two late, where their absence would be a traceback)
import prometheus_client
import uvicorn
import uvloop  # noqa: F401
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from buildtool.errors import Error
from buildtool.serving import inference_protocol, metrics, openai, scoring
from buildtool.serving.http import Call, Endpoint, Handler, Refusal
from buildtool.serving.packages import Packages
from buildtool.serving.settings import Settings

_POLL_SECONDS = 0.5
_KEEP_ALIVE_SECONDS = 75  # longer than proxies and clients keep theirs, so that they close first
_log = logging.getLogger("buildtool")


def serve(paths: Sequence[Path], settings: Settings) -> None:
    logging.basicConfig(format="%(message)s")
    _log.setLevel(logging.INFO)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would compete with the library's
    sys.setswitchinterval(0.0005)  # the library sits idle while its caller waits for the GIL
    packages = Packages(paths, settings)
    with _listening(settings) as listener:
        host, port = listener.getsockname()[:2]
        for slot in packages.slots.values():
            _log.info("%s %s: %s", slot.name, slot.served.model.version, "; ".join(slot.served.notes) or "generates")
        if not ipaddress.ip_address(host).is_loopback and not settings.api_key:
            _log.warning("warning: anyone who can reach this port may use it; set BUILDTOOL_API_KEY to require a key")
        config = uvicorn.Config(
            _application(packages, settings),
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,  # type: ignore[arg-type]
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, which would turn a clean stop into a failure.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        print(
            f"serving {', '.join(packages.slots)} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True
        )
        server.run([listener])


def _listening(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise Error(f"cannot listen on {settings.host}:{settings.port}: {getattr(error, 'strerror', error)}") from None


async def _metrics(call: Call) -> Response:
    content = prometheus_client.generate_latest(metrics.REGISTRY)
    return Response(content, media_type="text/plain; version=0.0.4; charset=utf-8")


def _application(packages: Packages, settings: Settings) -> Starlette:
    endpoints = [(each, part.refuse) for part in (openai, inference_protocol, scoring) for each in part.ENDPOINTS]
    endpoints.append((Endpoint("/metrics", _metrics, "GET"), scoring.refuse))
    routes = [
        Route(each.path, Handler(each, refuse, packages, settings), methods=[each.method]) for each, refuse in endpoints
    ]

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        refuse = {"/v1": openai.refuse, "/v2": inference_protocol.refuse}.get(request.url.path[:3], scoring.refuse)
        response = refuse(Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}"))
        response.headers.update(error.headers or {})
        return response

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))  # for large bodies
        stopped = threading.Event()
        threading.Thread(target=_keep_house, args=(packages, stopped), name="reloader", daemon=True).start()
        yield
        stopped.set()

    return Starlette(routes=routes, exception_handlers={HTTPException: no_route}, lifespan=lifespan)


def _keep_house(packages: Packages, stopped: threading.Event) -> None:
    while not stopped.wait(_POLL_SECONDS):
        for slot in packages.slots.values():
            slot.reload_if_changed()
            slot.trim_if_idle()
