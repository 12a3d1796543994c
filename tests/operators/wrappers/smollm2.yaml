# Text generation over a KV cache, which each context keeps as its state.
name: smollm2
version: 1.0.0

model:
  python: cached_llama.py:CachedLlama
  args: {source: HuggingFaceTB/SmolLM2-135M-Instruct, positions: 512}

dims:
  prompt: {max: 256, tune: [32]}

entries:
  prefill:
    inputs: {ids: {dtype: int64, shape: [1, prompt], range: [0, 49151]}}
    outputs: [logits]
  decode:
    inputs: {token: {dtype: int64, shape: [1, 1], range: [0, 49151]}}
    outputs: [logits]
