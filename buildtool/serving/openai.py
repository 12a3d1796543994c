"""OpenAI's routes: models, embeddings, completions and chat."""

from __future__ import annotations

import base64
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import orjson
from starlette.responses import Response

from buildtool.errors import Error
from buildtool.serving import metrics
from buildtool.serving import openai_requests as bodies
from buildtool.serving.encoding import EMBEDDING, Row
from buildtool.serving.http import Call, Endpoint, Events, Refusal, as_refusal, json_response, parsed
from buildtool.serving.packages import Served
from buildtool.text.completion import Completion, Prompt, TooLongError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def refuse(error: Exception) -> Response:
    refusal = as_refusal(error)
    code = "context_length_exceeded" if isinstance(error, TooLongError) else refusal.code
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    fields = {"message": str(refusal), "type": kind, "param": refusal.parameter, "code": code}
    return json_response({"error": fields}, 400 if refusal.status == 422 else refusal.status)


def _described(served: Served) -> dict[str, Any]:
    return {"id": served.model.name, "object": "model", "created": served.created, "owned_by": "buildtool"}


async def _models(call: Call) -> Response:
    return json_response({"object": "list", "data": [_described(slot.served) for slot in call.packages.slots.values()]})


async def _model(call: Call) -> Response:
    return json_response(_described(call.packages[call.request.path_params["name"]].served))


async def _embeddings(call: Call) -> Response:
    body = await call.computed(parsed, bodies.Embeddings, call.body)
    served = call.admit(body.model)
    served.require_tokenizer()
    if (encoder := served.encoder_with(EMBEDDING)) is None:
        raise Error(
            f"{body.model} has no entry from tokens to a '{EMBEDDING}'; build it with model.sentence_transformers, "
            "or give that name to your own model's output"
        )
    if body.dimensions not in (None, width := encoder.widths[EMBEDDING]):
        raise Refusal(400, f"dimensions: {body.model} gives {width}, and cannot shorten them", "dimensions")
    inputs: list[Any] = list(body.input)
    rows: list[Row]
    if isinstance(inputs[0], str):
        rows = await call.computed(encoder.tokenized, inputs, "right" if body.truncate else None)
    elif body.truncate:
        raise Refusal(400, "truncate: this is for texts, and not for tokens", "truncate")
    else:
        rows = [(tokens, None) for tokens in inputs]
    vectors: list[Any] = await encoder.run(rows, EMBEDDING)
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    count = sum(len(tokens) for tokens, _ in rows)
    metrics.tokens.labels(body.model, "prompt").inc(count)
    usage = {"prompt_tokens": count, "total_tokens": count}
    return json_response({"object": "list", "data": data, "model": body.model, "usage": usage})


async def _completions(call: Call) -> Response:
    body = await call.computed(parsed, bodies.Completions, call.body)
    served = call.admit(body.model)

    def prompts() -> list[Prompt]:
        given: list[Any] = list(body.prompt)
        return [
            Prompt.of_text(served.require_tokenizer(), each) if isinstance(each, str) else Prompt(each)
            for each in given
        ]

    return await _Answer(served, body, await call.computed(prompts)).response(call)


async def _chat(call: Call) -> Response:
    body = await call.computed(parsed, bodies.Chat, call.body)
    served, messages = call.admit(body.model), [message.for_template() for message in body.messages]
    served.require_generation()
    prompt = await call.computed(Prompt.of_chat, served.require_tokenizer(), messages, body.chat_template_kwargs)
    return await _Answer(served, body, [prompt]).response(call)


class _Answer:
    def __init__(self, served: Served, body: bodies.Generation, prompts: list[Prompt]) -> None:
        self._served, self._body, self._is_chat = served, body, isinstance(body, bodies.Chat)
        self._choices = [
            Completion(
                served.model,
                served.require_tokenizer(),
                prompt,
                body.max_tokens,
                [body.stop] if isinstance(body.stop, str) else body.stop,
                body.ignore_eos,
                temperature=body.temperature if body.top_p else 0,
                top_k=body.top_k,
                top_p=body.top_p or None,
                seed=None if body.seed is None else (body.seed + draw) % 2**64,
            )
            for prompt in prompts
            for draw in range(body.n)
        ]
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._is_chat else "text_completion"
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._heading = {"id": name, "object": kind, "created": int(time.time()), "model": body.model}

    async def response(self, call: Call) -> Response:
        streams = self._served.require_generation()
        events = await call.stack.enter_async_context(contextlib.aclosing(streams.merged(self._choices)))
        call.stack.callback(self._count_tokens)
        if self._body.stream:
            # The status waits for the first piece, so that a prompt that the library refuses gets an error's.
            chunks = self._chunks(await anext(events), events)
            return Events(await call.stack.enter_async_context(contextlib.aclosing(chunks)))  # type: ignore[type-var]
        pieces: list[list[str]] = [[] for _ in self._choices]
        async for index, piece in events:
            pieces[index].append(piece or "")
        choices = [self._choice(index, "".join(text), True, True) for index, text in enumerate(pieces)]
        return json_response(self._heading | {"choices": choices, "usage": self._usage()})

    async def _chunks(self, first: tuple[int, Any], events: AsyncIterator[tuple[int, Any]]) -> AsyncIterator[bytes]:
        wants_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        heading, begun = self._heading | ({"usage": None} if wants_usage else {}), set()

        def chunk(index: int, piece: str | None) -> bytes:
            choice = self._choice(index, piece or "", index not in begun, piece is None)
            begun.add(index)
            return orjson.dumps(heading | {"choices": [choice]})

        yield chunk(*first)
        try:
            async for event in events:
                yield chunk(*event)
        except Exception as error:
            yield bytes(refuse(error).body)
            return
        if wants_usage:
            yield orjson.dumps(heading | {"choices": [], "usage": self._usage()})
        yield b"[DONE]"

    def _choice(self, index: int, text: str, is_first: bool, is_last: bool) -> dict[str, Any]:
        content: dict[str, Any] = {"text": text}
        if self._is_chat:
            role = {"role": "assistant"} if is_first else {}
            content = {"delta" if self._body.stream else "message": role | {"content": text}}
        reason = self._choices[index].finish_reason if is_last else None
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> dict[str, int]:
        read = sum(choice.prompt_tokens for choice in self._choices) // self._body.n
        made = sum(choice.new_tokens for choice in self._choices)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}

    def _count_tokens(self) -> None:
        usage = self._usage()
        for kind in ("prompt", "completion"):
            metrics.tokens.labels(self._body.model, kind).inc(usage[f"{kind}_tokens"])


ENDPOINTS = [
    Endpoint("/v1/models", _models, "GET"),
    Endpoint("/v1/models/{name}", _model, "GET"),
    Endpoint("/v1/embeddings", _embeddings),
    Endpoint("/v1/completions", _completions),
    Endpoint("/v1/chat/completions", _chat),
]
