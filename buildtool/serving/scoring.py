"""The routes of text-embeddings-inference for rerankers and classifiers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from buildtool.serving import metrics
from buildtool.serving.encoding import LOGITS, MOST_TEXTS, Encoder
from buildtool.serving.http import Body, Call, Endpoint, Refusal, as_refusal, json_response, parsed
from buildtool.text.completion import TooLongError
from buildtool.text.tokenizer import Text

_Sequence = Annotated[list[str], Field(min_length=1, max_length=2)]  # a text, or a pair
_TYPES = {424: "Backend", 429: "Overloaded", 500: "Backend", 503: "Overloaded"}


class _Request(Body):
    model: str | None = None  # needed only where several packages could answer
    raw_scores: bool = False
    truncate: bool = False
    truncation_direction: Literal["Left", "Right", "left", "right"] = "Right"


class _Rerank(_Request):
    query: str
    texts: list[str] = Field(min_length=1, max_length=MOST_TEXTS)
    return_text: bool = False


class _Predict(_Request):
    inputs: str | _Sequence | Annotated[list[_Sequence], Field(min_length=1, max_length=MOST_TEXTS)]


def refuse(error: Exception) -> Response:
    refusal = as_refusal(error)
    status = 413 if isinstance(error, TooLongError) else refusal.status
    return json_response({"error": str(refusal), "error_type": _TYPES.get(status, "Validation")}, status)


async def _health(call: Call) -> Response:
    return Response()


async def _rerank(call: Call) -> Response:
    body = await call.computed(parsed, _Rerank, call.body)
    encoder = _chosen(call, body.model, "reranker", lambda labels: labels == 1)
    logits = np.concatenate(await _logits(call, encoder, [(body.query, text) for text in body.texts], body))
    scores = logits if body.raw_scores else _sigmoid(logits)
    return json_response(
        [
            {"index": index, "score": scores[index]} | ({"text": body.texts[index]} if body.return_text else {})
            for index in np.argsort(-logits, kind="stable").tolist()
        ]
    )


async def _predict(call: Call) -> Response:
    body = await call.computed(parsed, _Predict, call.body)
    encoder = _chosen(call, body.model, "classifier", lambda labels: labels > 0)
    given: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = isinstance(given[0], list)
    texts = [tuple(each) if len(each) == 2 else each[0] for each in (given if is_batch else [given])]
    answers = [_labelled(encoder.config, row, body.raw_scores) for row in await _logits(call, encoder, texts, body)]
    return json_response(answers if is_batch else answers[0])


def _chosen(call: Call, name: str | None, role: str, fits: Callable[[int], bool]) -> Encoder:
    """Without a name, the one package that fits. A reranker is also a classifier, but the last choice for one."""
    slots = call.packages.slots if name is None else {name: call.packages[name]}
    encoders = {each: slot.served.encoder_with(LOGITS) for each, slot in slots.items()}
    labels = {each: found.widths[LOGITS] for each, found in encoders.items() if found and fits(found.widths[LOGITS])}
    names = [each for each in labels if labels[each] > 1] or [*labels]
    if len(names) > 1:
        raise Refusal(422, f"model: choose one of {', '.join(names)}")
    if not names or (encoder := call.admit(names[0]).encoder_with(LOGITS)) is None:
        subject = "no package here is a" if name is None else f"{name} is not a"
        raise Refusal(424, f"{subject} {role}, with a tokenizer and a row of '{LOGITS}' for each text")
    return encoder


async def _logits(call: Call, encoder: Encoder, texts: Sequence[Text], body: _Request) -> list[np.ndarray]:
    # A query is tokenized again with each text.
    size = sum(len(text) if isinstance(text, str) else sum(map(len, text)) for text in texts)
    if size > 8 * call.limit:
        raise Refusal(413, f"the pairs have {size} characters together, and the limit is {8 * call.limit}")
    cut = body.truncation_direction.lower() if body.truncate else None
    rows = await call.computed(encoder.tokenized, texts, cut, is_large=size > 16_384)
    metrics.tokens.labels(call.model_name, "prompt").inc(sum(len(tokens) for tokens, _ in rows))
    return await encoder.run(rows, LOGITS)


def _labelled(config: dict[str, Any], logits: np.ndarray, is_raw: bool) -> list[dict[str, Any]]:
    if is_raw or config.get("problem_type") == "regression":
        scores = logits
    elif len(logits) == 1 or config.get("problem_type") == "multi_label_classification":
        scores = _sigmoid(logits)
    else:
        scores = np.exp(logits - np.logaddexp.reduce(logits))
    names = config["id2label"] if len(config.get("id2label") or ()) == len(logits) else {}
    order = np.argsort(-logits, kind="stable").tolist()
    return [{"score": scores[index], "label": names.get(str(index), f"LABEL_{index}")} for index in order]


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))  # type: ignore[no-any-return]


ENDPOINTS = [
    Endpoint("/health", _health, "GET", is_open=True),
    Endpoint("/rerank", _rerank),
    Endpoint("/predict", _predict),
]
