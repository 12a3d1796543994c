# Speech to text. `encode` leaves the audio in the context's state for `decode`.
name: whisper
version: 1.0.0

model:
  python: cached_whisper.py:CachedWhisper
  args: {source: openai/whisper-tiny}

entries:
  encode:
    inputs: {features: {dtype: float32, shape: [1, 80, 3000], range: [-1, 1]}}
    outputs: [audio]
  decode:
    inputs: {token: {dtype: int64, shape: [1, 1], range: [0, 51864]}}
    outputs: [logits]
