# DeBERTa V2 xlarge, with 3.5 GB of weights.
extends: albert-amp.yaml
name: deberta

model:
  python: large_models.py:deberta

inputs:
  input_ids: {range: [0, 128099]}
