# A ranking model whose wide layers run in fp8, tuned exhaustively, and packed when its weights are loaded.
name: ranking
version: 1.0.0

model:
  python: ranking.py:Ranker
  weights: random

dims:
  batch: {max: 3072, tune: [3072]}

inputs:
  dense:  {dtype: float32, shape: [batch, 256]}
  sparse: {dtype: int64, shape: [batch, 24, 8], range: [0, 9999]}
outputs: [logits]

precision:
  default: bf16
  overrides:
    - {type: Linear, min_in: 3000, min_out: 3000, use: fp8}

autotune: {effort: exhaustive, top_k: 100, discard_unpredicted: true}
constant_folding: load

passes:
  add: [relu_nan_to_num]
  pad_strides: false

matrix:
  target: [gfx942, sm_90]
