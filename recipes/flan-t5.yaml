# An encoder-decoder for text: model.generate(**tokenizer(texts)). See docs/generation.md.
name: flan-t5
version: 1.0.0

model:
  huggingface: google/flan-t5-small

generate: {max_length: 512, max_encoder_length: 512}
