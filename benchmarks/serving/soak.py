"""Mixed requests to four small models, some malformed and some abandoned, which are replaced in the middle.

Each answer is compared with the one that the same request got alone, from a server of the old models or the new.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import transformers
from load import Client, ours, sentences, usage

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from serving import models
from support.project import Project

NAMES, CLIENTS = ("embed", "chat", "rank", "mood"), 24


def build(project):
    folder, head = project.folder, transformers.BertForSequenceClassification
    models.sentence_model(folder / "embed"), models.chat_model(folder / "chat")
    models.bert(folder / "rank", head, num_labels=1), models.bert(folder / "mood", head, num_labels=3)
    assert not any(project.cli("init", name).status for name in NAMES)
    recipes = [f"{name}.yaml" for name in NAMES]
    assert not project.cli("build", *recipes, "--set", "autotune=off", "-o", "old").status
    changed = "--set", "model.args.hidden_act=relu", "--set", "version=0.2.0"
    assert not project.cli("build", *recipes, "--set", "autotune=off", "-o", "new", *changed).status
    return [[next(folder.glob(f"{age}/{name}-*/*/*")) for name in NAMES] for age in ("old", "new")]


def requests():
    """Each with the status that it deserves."""
    texts = [text[: 5 + number] for number, text in enumerate(sentences(40))]
    for number, text in enumerate(texts):
        chat = {"model": "chat", "messages": [{"role": "user", "content": text}], "temperature": 0}
        ids = {"datatype": "INT64", "shape": [1, number + 1], "data": [1] * (number + 1)}
        tensors = [ids | {"name": name} for name in ("attention_mask", "token_type_ids", "input_ids")]
        yield "/v1/embeddings", {"model": "embed", "input": text}, 200
        yield "/v1/embeddings", {"model": "embed", "input": texts[number : number + 3]}, 200
        yield "/rerank", {"query": "a", "texts": [text]}, 200
        yield "/predict", {"inputs": text}, 200
        yield "/v1/chat/completions", chat | {"max_tokens": 1 + number % 8}, 200
        yield "/v2/models/mood/infer", {"inputs": tensors}, 200
        yield [
            ("/v1/embeddings", {"model": "embed", "input": [1, 70_000 + number]}, 400),
            ("/v1/chat/completions", json.dumps(chat).encode()[: number + 1], 400),
            ("/v2/models/mood/infer", {"inputs": tensors[:2]}, 400),
            ("/v1/completions", {"model": f"absent{number}", "prompt": text}, 404),
            ("/predict", {"inputs": text * 99}, 413),
        ][number % 5]


def same(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one.keys() - {"id", "created"})
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return abs(one - other) < 1e-4 if isinstance(one, float) else one == other


async def alone(port, cases):
    with contextlib.closing(Client(port)) as client:
        return [json.loads((await client.post(path, body))[1]) for path, body, _ in cases]


async def soak(port, server, cases, wanted, count, reload):
    pending, tally, draws = iter(range(count)), Counter(), random.Random(0)

    async def work():
        client = Client(port)
        for number in pending:
            if not number % (count // 10):
                print(f"{number} requests: {usage(server.pid)} MB and threads", flush=True)
            if number == count // 2:
                reload()
            path, body, status = cases[at := draws.randrange(len(cases))]
            if draws.random() < 0.04:
                longer = {"stream": bool(number % 2), "max_tokens": 100} if "chat" in path and status == 200 else None
                await client.send(path, body | longer if longer else body)
                await asyncio.sleep(draws.random() * 0.01)
                client.close()
                tally["abandoned"] += 1
                continue
            found, content = await client.post(path, body)
            ages = [age for age, each in wanted.items() if found == status and same(json.loads(content), each[at])]
            tally["WRONG" if not ages else "refused" if status != 200 else ages[0]] += 1
        client.close()

    await asyncio.gather(*(work() for _ in range(CLIENTS)))
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    options, cases, wanted = parser.parse_args(), list(requests()), {}
    with tempfile.TemporaryDirectory() as folder:
        old, new = build(Project(folder))
        for age, packages in (("old", old), ("new", new)):
            with ours(*packages) as (port, _):
                wanted[age] = asyncio.run(alone(port, cases))

        def reload():
            for path, fresh in zip(old, new, strict=True):
                shutil.rmtree(path)
                fresh.rename(path)

        with ours(*old) as (port, server):
            start = time.perf_counter()
            tally = asyncio.run(soak(port, server, cases, wanted, options.requests, reload))
            print(f"{dict(tally)} in {time.perf_counter() - start:.0f} s; {usage(server.pid)} MB and threads")
            time.sleep(5)
            print(f"5 s later: {usage(server.pid)} MB and threads")
    return bool(tally["WRONG"] or not tally["new"])


if __name__ == "__main__":
    sys.exit(main())
