"""The bodies of OpenAI's requests. A parameter that we lack is accepted only at the value that does nothing."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from buildtool.serving.encoding import MOST_TEXTS
from buildtool.serving.http import Body

MOST_CHOICES = 128

_Token = Annotated[int, Field(ge=0, lt=2**31)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Texts = str | list[str] | list[_Token] | list[list[_Token]]


def listed(given: Any, name: str, most: int) -> list[Any]:
    """Each text, or each list of tokens."""
    items = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    if not 0 < len(items) <= most:
        raise ValueError(f"{name} must hold from 1 to {most} texts, not {len(items)}")
    return items  # type: ignore[no-any-return]


class _Request(Body):
    model: str
    user: str | None = None  # it names the caller, and asks for nothing


class Embeddings(_Request):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False

    @model_validator(mode="after")
    def _as_list(self) -> Embeddings:
        self.input = listed(self.input, "input", MOST_TEXTS)
        return self


class _StreamOptions(Body):
    include_usage: bool = False


class Generation(_Request):
    IDLE: ClassVar[dict[str, Any]] = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}

    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int | None = Field(None, ge=1, lt=2**31)
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # `logprobs: 0` asks for something, and equals False.
        idle = [
            key
            for key, value in cls.IDLE.items()
            if given.get(key) == value and (value is False) == (given[key] is False)
        ]
        return {key: value for key, value in given.items() if key not in idle}

    @model_validator(mode="after")
    def _streams_if_it_has_options(self) -> Generation:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream")
        return self


class Completions(Generation):
    IDLE = Generation.IDLE | {"echo": False, "best_of": 1, "suffix": "", "logprobs": False}

    prompt: _Texts
    max_tokens: int | None = Field(16, ge=1)

    @model_validator(mode="after")
    def _as_list(self) -> Completions:
        self.prompt = listed(self.prompt, "prompt", MOST_CHOICES // self.n)
        return self


class _Part(Body):
    type: Literal["text"]
    text: str


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class Chat(Generation):
    IDLE = Generation.IDLE | {"logprobs": False, "store": False, "tools": [], "tool_choice": "none"}
    IDLE |= {"response_format": {"type": "text"}, "modalities": ["text"]}

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _one_limit(self) -> Chat:
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        self.max_tokens = next(iter(limits), None)
        return self
