"""Chat over HTTP with several clients, beside llama.cpp's server.

python benchmarks/serving/chat.py dist/chat-1.0.0 --llama-server PATH --gguf FILE

Give both the same bits: `precision.weights: int8` for Q8_0, or `int4` for Q4_0.
"""

import argparse
import asyncio
import json
import os
import time

from load import ours, running, sentences, timed

import buildtool

ROUNDS, NEW_TOKENS = 3, 64


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--clients", type=int, default=8)
    options = parser.parse_args()
    settings = {"model": buildtool.load(options.package).name, "max_tokens": NEW_TOKENS, "temperature": 0}
    bodies = [
        settings | {"messages": [{"role": "user", "content": f"Explain this: {text}"}], "ignore_eos": True}
        for text in sentences(2 * options.clients * ROUNDS)
    ]
    flags = "-m", options.gguf, "-np", options.clients, "-c", 512 * options.clients, "-t", len(os.sched_getaffinity(0))
    with ours(options.package) as (port, _), running(options.llama_server, *flags) as (other, _):
        time.sleep(3)  # llama.cpp listens before it has loaded
        best = {"ours": 0, "llama.cpp": 0}
        for turn in range(ROUNDS):
            for name, each in zip(best, (port, other), strict=True):
                load = timed(each, "/v1/chat/completions", bodies[turn::ROUNDS], options.clients)
                seconds, results = asyncio.run(load)
                made = sum(json.loads(content)["usage"]["completion_tokens"] for content, _ in results)
                best[name] = max(best[name], made / seconds)
    figures = ", ".join(f"{name} {speed:.0f} tokens/s" for name, speed in best.items())
    print(f"{figures}: {best['ours'] / best['llama.cpp']:.2f}x")


if __name__ == "__main__":
    main()
