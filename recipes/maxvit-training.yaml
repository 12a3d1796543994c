# One training step of MaxViT: the loss, and each parameter's gradient as grad.NAME.
# For a CPU: --set target=cpu --set precision=fp32 --set dims.batch='{min: 2, max: 2}'
name: maxvit-training
version: 1.0.0

model:
  python: training_step.py:Step
  args: {name: maxvit_nano_rw_256}
  weights: random
  train: true

dims:
  batch: {min: 64, max: 64}

inputs:
  images: {dtype: float32, shape: [batch, 3, 256, 256]}
  labels: {dtype: int64, shape: [batch], range: [0, 999]}
outputs: [loss, logits]

gradients: {loss: loss, wrt: parameters}

precision: bf16
target: sm_90
