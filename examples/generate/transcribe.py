"""Transcribes up to 30 seconds of English, greedily, from a 16-bit WAV file at 16 kHz.

buildtool build recipes/whisper.yaml
python examples/generate/transcribe.py dist/whisper-2.0.0 speech.wav
"""

import sys
import wave

import numpy as np
from transformers import WhisperProcessor

import buildtool

SOURCE = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def main(package, path):
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} must have 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        rate = file.getframerate()
    processor = WhisperProcessor.from_pretrained(SOURCE)
    features = processor(frames.mean(1) / 32768, sampling_rate=rate, return_tensors="np").input_features
    tokenizer = processor.tokenizer
    prompt = tokenizer.convert_tokens_to_ids(PROMPT)
    (tokens,) = buildtool.load(package).generate([prompt], input_features=features)
    print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
