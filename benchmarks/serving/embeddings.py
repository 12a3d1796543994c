"""Embeddings over HTTP, beside sentence-transformers behind the same framework, and beside the package in process.

python benchmarks/serving/embeddings.py dist/minilm-1.0.0
"""

import argparse
import asyncio
import base64
import json
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tokenizers
from load import ours, running, sentences, timed, usage

import buildtool
from buildtool.loader import find_package
from buildtool.package import manifest

CLIENTS, ROUNDS = 32, 5


def peer(name, port):
    """/plain runs each request by itself, and /batched all that have queued up."""
    import uvicorn
    from sentence_transformers import SentenceTransformer
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    model, queue, lock = SentenceTransformer(name, device="cpu"), [], asyncio.Lock()

    def answer(vector):
        return JSONResponse({"data": [{"embedding": base64.b64encode(vector.tobytes()).decode()}]})

    async def plain(request):
        return answer(model.encode((await request.json())["input"]))

    async def batched(request):
        queue.append(job := [(await request.json())["input"]])
        async with lock:
            if len(job) == 1:
                jobs, queue[:] = queue[:], []
                vectors = await asyncio.to_thread(model.encode, [each[0] for each in jobs], batch_size=8)
                for each, vector in zip(jobs, vectors, strict=True):
                    each.append(vector)
        return answer(job[1])

    routes = [Route(f"/{each.__name__}", each, methods=["POST"]) for each in (plain, batched)]
    uvicorn.run(Starlette(routes=routes), port=port, log_level="warning")


def in_process(model, tokenizer, texts, rows):
    """All the texts are known beforehand, and so are sorted by length."""
    start, encodings = time.perf_counter(), sorted(tokenizer.encode_batch(texts), key=len)
    for group in (encodings[at : at + rows] for at in range(0, len(texts), rows)):
        ids, mask = np.zeros((2, len(group), len(group[-1])), np.int64)
        for row, each in enumerate(group):
            ids[row, : len(each)], mask[row, : len(each)] = each.ids, 1
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        model(*(given[info.name] for info in model.entries["forward"].inputs))
    return time.perf_counter() - start


def vectors(results):
    return np.array([np.frombuffer(base64.b64decode(json.loads(x)["data"][0]["embedding"]), "f") for x, _ in results])


def burst(model):
    given = {info.name: np.ones((8, 128), np.int64) for info in model.entries["forward"].inputs}
    model(**given)
    before = usage()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda _: len(model(**given)), range(CLIENTS)))
        during = usage()
    time.sleep(3)
    print(f"loader, in MB and threads: {before} before {CLIENTS} callers, {during} with them, {usage()} 3 s later")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("--requests", type=int, default=320)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = find_package(options.package)
    if options.port:
        return peer(manifest.read(folder)["source"]["name"], options.port)
    model, texts = buildtool.load(folder), sentences(options.requests)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "assets/tokenizer.json"))
    tokenizer.no_padding(), tokenizer.no_truncation()
    burst(model)
    bodies = [{"model": model.name, "input": text, "encoding_format": "base64"} for text in texts]
    with ours(folder) as (port, server), running(sys.executable, __file__, folder) as (other, _):
        routes = {
            "ours": (port, "/v1/embeddings"),
            "plain peer": (other, "/plain"),
            "batching peer": (other, "/batched"),
        }
        times, answers, idle = defaultdict(list), {}, usage(server.pid)
        for _ in range(ROUNDS):
            times["in process"].append(min(in_process(model, tokenizer, texts, rows) for rows in (32, 8)))
            for name, route in routes.items():
                seconds, answers[name] = asyncio.run(timed(*route, bodies, CLIENTS))
                times[name].append(seconds)
        rested, added = usage(server.pid), []
        for start in range(0, 200, 10):
            lone = asyncio.run(timed(*routes["ours"], bodies[start : start + 10], 1))[1]
            direct = [in_process(model, tokenizer, [text], 1) for text in texts[start : start + 10]]
            added += [seconds - own for (_, seconds), own in zip(lone, direct, strict=True)]
    for name, seconds in times.items():
        ratio = statistics.median(np.divide(seconds, times["ours"]))
        print(f"{name}: {len(texts) / statistics.median(seconds):.0f} requests/s; ours is {ratio:.2f}x that")
    print(f"a lone request adds {1e3 * statistics.median(added):.2f} ms (median)")
    print(f"server, in MB and threads: {idle} at its start, {rested} some seconds after a burst")
    print(
        f"largest difference from the peer: {abs(vectors(answers['ours']) - vectors(answers['plain peer'])).max():.1e}"
    )


if __name__ == "__main__":
    main()
