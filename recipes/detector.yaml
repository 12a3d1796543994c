# From an image of any size to its final boxes. It needs transformers, timm and torchvision.
name: detector
version: 1.0.0

model:
  python: detector.py:Detector

dims:
  height: {min: 32, max: 4096, tune: [480]}
  width:  {min: 32, max: 4096, tune: [640]}

inputs:
  image: {dtype: uint8, shape: [height, width, 3], range: [0, 255]}

# Noise holds no objects, so the gate needs a photograph to see any box:
# samples: [photograph.npz]
