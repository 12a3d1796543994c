"""The commands that need an extra: generate and serve."""

from __future__ import annotations

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator

from buildtool import loader
from buildtool.errors import Error, UsageError
from buildtool.loader.generation import why_no_generation
from buildtool.package.contents import ASSETS
from buildtool.recipe.spelling import parse_size


@contextlib.contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(f"this command needs {error.name}; install buildtool with its '{extra}' extra") from None


def generate(options: Namespace) -> None:
    with _needing("text"):
        from buildtool.text import completion, tokenizer

    folder = loader.find_package(options.package, options.precision)
    model = loader.load(folder, threads=options.threads)
    if model.generation is None:
        raise Error(why_no_generation(model.name))
    if not (folder / ASSETS / tokenizer.FILE).is_file():
        raise Error(tokenizer.why_no_tokenizer(model.name))
    reader = tokenizer.Tokenizer(folder / ASSETS)
    if options.raw or reader.template is None:
        prompt = completion.Prompt.of_text(reader, options.text)
    else:
        prompt = completion.Prompt.of_chat(reader, [{"role": "user", "content": options.text}])
    sampling = {"temperature": options.temperature, "seed": options.seed}
    answer = completion.Completion(model, reader, prompt, options.max_new_tokens, **sampling)
    for piece in answer:
        print(piece, end="", flush=True)
    print()
    if answer.finish_reason == "length" and options.max_new_tokens is None:
        print(f"warning: the answer ends at the package's {model.generation.max_length} tokens", file=sys.stderr)


def serve(options: Namespace) -> None:
    with _needing("serve"):
        from buildtool.serving import running, settings

    body = options.max_body and parse_size(options.max_body)
    if options.max_body is not None and not body:
        raise UsageError(f"--max-body: expected a size such as 512K or 16M, not '{options.max_body}'")
    key = os.environ.get("BUILDTOOL_API_KEY") if options.api_key is None else options.api_key
    if key is not None and not key.strip():
        raise UsageError("the API key is empty; give one, or unset it to serve without one")
    chosen = settings.Settings(
        host=options.host,
        port=options.port,
        api_key=key and key.strip(),
        max_queue=options.max_queue,
        drain_seconds=options.drain_seconds,
        precision=options.precision,
        threads=options.threads,
        device=options.device,
        cache_tokens=options.cache_tokens,
        **({"max_text_body": body, "max_tensor_body": body} if body else {}),  # type: ignore[arg-type]
    )
    running.serve(options.packages, chosen)
