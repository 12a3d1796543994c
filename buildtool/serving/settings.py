"""What the command line tells the server."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    api_key: str | None
    max_queue: int  # requests in hand, for each model
    drain_seconds: float
    precision: str | None
    threads: int | None
    device: str | None
    cache_tokens: int | None
    max_text_body: int = 2 << 20  # tokenizing takes about a hundred times a text's size in memory
    max_tensor_body: int = 64 << 20
