"""Answers a question, greedily.

buildtool build recipes/smollm2.yaml
python examples/generate/chat.py dist/smollm2-1.0.0 "What is a compiler?"
"""

import sys

import numpy as np

import buildtool

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(context, prompt, most, end):
    logits = context.entries["prefill"](ids=np.array([prompt], np.int64))["logits"]
    for _ in range(most):
        token = int(logits.argmax())
        yield token
        if token == end:
            return
        logits = context.entries["decode"](token=np.array([[token]], np.int64))["logits"]


def main(package, question):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    tokens = generate(buildtool.load(package).context(), prompt["input_ids"], 200, tokenizer.eos_token_id)
    print(tokenizer.decode(list(tokens), skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
