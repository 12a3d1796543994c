"""What /metrics reports."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_OURS: dict[str, Any] = {"namespace": "buildtool", "registry": REGISTRY}
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(9))

requests = Counter("requests", "Answered requests. 499 is a client that left.", ["route", "model", "status"], **_OURS)
seconds = Histogram("request_seconds", "Time to an answer's first byte.", ["route", "model"], buckets=_SECONDS, **_OURS)
in_hand = Gauge("requests_in_hand", "Requests that wait or run.", ["model"], **_OURS)
batch_rows = Histogram("batch_rows", "Rows in a call of the library.", ["model"], buckets=_ROWS, **_OURS)
sequences = Gauge("sequences", "Sequences that hold pages of the KV cache.", ["model"], **_OURS)
tokens = Counter("tokens", "Tokens read and generated.", ["model", "kind"], **_OURS)
reloads = Counter("reloads", "Changed packages that were taken up, or refused.", ["model", "result"], **_OURS)
