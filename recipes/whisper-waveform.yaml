# Speech to text with no feature extractor beside it: pass what `log_mel` returns to `generate`.
name: whisper-waveform
version: 1.0.0

model:
  python: speech.py:listener

dims:
  batch:   {max: 8, tune: [1]}
  samples: {max: 480000, tune: [160000]}

entries:
  log_mel:
    inputs: {waveform: {dtype: float32, shape: [batch, samples], range: [-1, 1]}}
    outputs: [input_features]

generate: {max_sequences: 8}
