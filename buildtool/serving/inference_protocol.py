"""The Open Inference Protocol over HTTP, with its extension for binary tensors."""

from __future__ import annotations

import contextlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
from pydantic import Field
from starlette.responses import Response

import buildtool
from buildtool.errors import Error
from buildtool.formats.generation import GENERATE
from buildtool.loader import TensorInfo
from buildtool.messages import suggestion
from buildtool.serving import wire_tensors
from buildtool.serving.batching import Tensors
from buildtool.serving.http import Body, Call, Endpoint, Refusal, as_refusal, json_response, parsed
from buildtool.serving.packages import Served

_HEADER_LENGTH = "inference-header-content-length"
_TOKENS = TensorInfo("input_ids", "int64", (1, "length"), (), False)


class _InputParameters(Body):
    binary_data_size: int | None = Field(default=None, ge=0)


class _Input(Body):
    name: str
    shape: list[int] = Field(max_length=32)
    datatype: str
    parameters: _InputParameters = _InputParameters()
    data: list[Any] | None = None


class _OutputParameters(Body):
    binary_data: bool | None = None


class _Output(Body):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _Parameters(Body):
    binary_data_output: bool = False
    max_new_tokens: int | None = None
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None


class _Request(Body):
    id: str | None = None
    parameters: _Parameters = _Parameters()
    inputs: list[_Input]
    outputs: list[_Output] = []


def refuse(error: Exception) -> Response:
    refusal = as_refusal(error)
    return json_response({"error": str(refusal)}, 400 if refusal.status == 422 else refusal.status)


async def _server(call: Call) -> Response:
    return json_response({"name": "buildtool", "version": buildtool.__version__, "extensions": ["binary_tensor_data"]})


async def _live(call: Call) -> Response:
    return json_response({"live": True})


async def _ready(call: Call) -> Response:
    """The server listens only once every package is loaded."""
    return json_response({"live": True, "ready": True})


async def _model_ready(call: Call) -> Response:
    _entry(call, call.packages[_package_name(call)].served)
    return json_response({"name": call.request.path_params["name"], "ready": True})


async def _metadata(call: Call) -> Response:
    served = call.packages[_package_name(call)].served
    inputs, outputs = _signature(served, _entry(call, served))
    described = {"inputs": [*map(wire_tensors.describe, inputs)], "outputs": [*map(wire_tensors.describe, outputs)]}
    name = call.request.path_params["name"]
    return json_response({"name": name, "versions": [served.model.version], "platform": "buildtool", **described})


async def _infer(call: Call) -> Response:
    served = call.admit(_package_name(call))
    entry = _entry(call, served)
    inputs, outputs = _signature(served, entry)
    request, tensors = await call.computed(_read, call, inputs)
    known, default = [info.name for info in outputs], request.parameters.binary_data_output
    as_binary = {
        each.name: default if each.parameters.binary_data is None else each.parameters.binary_data
        for each in request.outputs
    } or dict.fromkeys(known, default)
    for name in as_binary.keys() - known:
        raise Error(f"there is no output '{name[:100]}'; {suggestion(name, known, 'outputs')}")
    sampling = request.parameters.model_dump(exclude_unset=True, exclude={"binary_data_output"})
    if entry not in served.batchers:
        results = await _generated(served, tensors, sampling)
    elif sampling:
        raise Error(f"parameters.{min(sampling)}: this parameter is only for generation")
    else:
        results = await served.batchers[entry].submit([tensors], [*as_binary])[0]
    heading = {"model_name": call.request.path_params["name"], "model_version": served.model.version}
    heading["id"] = secrets.token_hex(12) if request.id is None else request.id
    is_large = sum(value.size for name, value in results.items() if not as_binary[name]) > 16_384
    return await call.computed(_answer, heading, results, as_binary, is_large=is_large)


def _package_name(call: Call) -> str:
    return str(call.request.path_params["name"]).partition(".")[0]


def _entry(call: Call, served: Served) -> str:
    """A model's name is its package's, or NAME.ENTRY."""
    path, model = call.request.path_params, served.model
    if path.get("version", model.version) != model.version:
        raise Refusal(404, f"{model.name} is at version {model.version}, not {path['version'][:100]}")
    known = [*served.batchers, *([GENERATE] if served.streams else [])]
    if (entry := path["name"].partition(".")[2] or served.default_entry) not in known:
        raise Refusal(404, f"name one of the entries: {', '.join(f'{model.name}.{name}' for name in known)}")
    return str(entry)


def _signature(served: Served, entry: str) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
    if entry in served.batchers:
        found = served.batchers[entry].entry
        # The loader widens these, exactly.
        return found.inputs, tuple(replace(x, dtype=x.dtype.replace("bfloat16", "float32")) for x in found.outputs)
    given = served.model.encoder_input or _TOKENS
    return (replace(given, shape=(1, *given.shape[1:])),), (replace(_TOKENS, name="output_ids"),)


def _read(call: Call, inputs: tuple[TensorInfo, ...]) -> tuple[_Request, Tensors]:
    body, stated = memoryview(call.body), call.request.headers.get(_HEADER_LENGTH, str(len(call.body)))
    if not stated.isdecimal() or len(stated) > 18 or (at := int(stated)) > len(body):
        raise Error(f"{_HEADER_LENGTH} is '{stated[:40]}', and the body has {len(body)} bytes")
    request, infos, tensors = parsed(_Request, body[:at]), {info.name: info for info in inputs}, {}
    for given in request.inputs:
        if given.name not in infos:
            raise Error(f"there is no input '{given.name[:100]}'; {suggestion(given.name, infos, 'inputs')}")
        if given.name in tensors:
            raise Error(f"input '{given.name}' was given twice")
        if ((size := given.parameters.binary_data_size) is None) == (given.data is None):
            raise Error(f"input '{given.name}' needs either data or binary_data_size")
        content = given.data if size is None else body[at : at + size]
        tensors[given.name] = wire_tensors.decode(infos[given.name], given.datatype, given.shape, content)
        at += size or 0
    if missing := [name for name in infos if name not in tensors]:
        raise Error(f"input '{missing[0]}' is missing")
    if at != len(body):
        raise Error(f"the body has {len(body)} bytes, and its header accounts for {at}")
    return request, tensors


async def _generated(served: Served, tensors: Tensors, sampling: dict[str, Any]) -> Tensors:
    ((name, value),) = tensors.items()
    if value.ndim < 2 or len(value) != 1:
        raise Error(f"input '{name}' must hold one sequence, as a batch of 1")

    def tokens() -> Iterator[int]:
        yield from served.model.stream(**{name if served.model.encoder_input else "prompt": value[0]}, **sampling)

    async with contextlib.aclosing(served.require_generation().merged([tokens()])) as events:
        return {"output_ids": np.array([[token async for _, token in events if token is not None]], np.int64)}


def _answer(heading: dict[str, Any], results: Tensors, as_binary: dict[str, bool]) -> Response:
    outputs, binary, is_finite = [], [], True
    for name, value in results.items():
        fields: dict[str, Any] = {
            "name": name,
            "datatype": wire_tensors.DATATYPES[value.dtype.name],
            "shape": value.shape,
        }
        if as_binary[name]:
            binary.append(value.tobytes())
            outputs.append(fields | {"parameters": {"binary_data_size": value.nbytes}})
        else:
            is_finite &= bool(np.isfinite(value).all())
            outputs.append(
                fields | {"data": value.astype("float32" if value.dtype == "float16" else value.dtype).ravel()}
            )
    answer = heading | {"outputs": outputs}
    if is_finite:
        header = orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY)
    else:  # orjson would write null, where clients expect NaN and Infinity
        header = json.dumps(answer, default=np.ndarray.tolist).encode()
    if not binary:
        return Response(header, media_type="application/json")
    lengths = {_HEADER_LENGTH: str(len(header))}
    return Response(b"".join([header, *binary]), headers=lengths, media_type="application/octet-stream")


ENDPOINTS = [
    Endpoint("/v2", _server, "GET"),
    Endpoint("/v2/health/live", _live, "GET", is_open=True),
    Endpoint("/v2/health/ready", _ready, "GET", is_open=True),
    *(
        endpoint
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        for endpoint in (
            Endpoint(model, _metadata, "GET"),
            Endpoint(f"{model}/ready", _model_ready, "GET"),
            Endpoint(f"{model}/infer", _infer, takes_tensors=True),
        )
    ),
]
