"""Renders a chat template. It is code from the hub, so it runs in Jinja's sandbox."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from buildtool.errors import Error
from buildtool.text.assets import read_settings

# These tags mark the assistant's part for training, and change no text.
_MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens

    def prompt(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The conversation so far, up to where the assistant's answer begins."""
        given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render({**self._special_tokens, **variables, **given})
        except Exception as error:
            raise Error(f"the chat template failed: {error}") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        source = _MARKS.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", self._source)
        return environment.from_string(source)


def template_in(folder: Path, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
    if (file := folder / "chat_template.jinja").is_file():
        return ChatTemplate(file.read_text(encoding="utf-8-sig"), special_tokens)
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = read_settings(folder, name).get("chat_template")
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}.get("default")
        if found:
            return ChatTemplate(found, special_tokens)
    return None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
