# Text generation over a paged KV cache. See docs/generation.md and examples/generate/chat.py.
name: smollm2
version: 2.0.0

model:
  huggingface: HuggingFaceTB/SmolLM2-135M-Instruct

generate: {max_length: 8192, max_sequences: 16}
