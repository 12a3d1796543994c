# Speech to text. See docs/generation.md and examples/generate/transcribe.py.
name: whisper
version: 2.0.0

model:
  huggingface: openai/whisper-tiny

generate: {max_sequences: 8}
