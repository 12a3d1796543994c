"""Answers a question, greedily, and prints the answer as it comes.

buildtool build recipes/smollm2.yaml
python examples/generate/chat.py dist/smollm2-2.0.0 "What is a compiler?"
"""

import sys

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import buildtool

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(package, question):
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    for token in buildtool.load(package).stream(prompt["input_ids"], max_new_tokens=200):
        printer.put(np.array([token]))
    printer.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
