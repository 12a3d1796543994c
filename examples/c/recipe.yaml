name: scorer
version: 1.0.0

model:
  python: model.py:scorer

dims:
  batch: {max: 64}

inputs:
  input: {dtype: float32, shape: [batch, 4]}
outputs: [scores]
