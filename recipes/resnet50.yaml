# ImageNet logits for normalised 224 x 224 images.
name: resnet50
version: 1.0.0

model:
  timm: resnet50.a1_in1k

dims:
  batch: {max: 32, tune: [1, 8]}

inputs:
  x: {dtype: float32, shape: [batch, 3, 224, 224]}
outputs: [logits]
