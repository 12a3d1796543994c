# ImageNet logits for 224 x 224 images scaled to -1..1.
name: vit
version: 1.0.0

model:
  huggingface: google/vit-base-patch16-224
  class: AutoModelForImageClassification

dims:
  batch: {max: 16, tune: [1, 8]}

inputs:
  pixel_values: {dtype: float32, shape: [batch, 3, 224, 224], range: [-1, 1]}
outputs: [logits]
