# SmolLM2 in bf16, for examples/generate/complete.c.
extends: smollm2.yaml
name: chat
version: 1.0.0

precision: bf16
