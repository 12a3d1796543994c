"""Transcribes up to 30 seconds of English, greedily, from a 16-bit WAV file at 16 kHz.

buildtool build recipes/whisper.yaml
python examples/generate/transcribe.py dist/whisper-1.0.0 speech.wav
"""

import sys
import wave

import numpy as np

import buildtool

SOURCE = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def transcribe(context, features, prompt, most, end):
    def logits_after(token):
        return context.entries["decode"](token=np.array([[token]], np.int64))["logits"]

    context.entries["encode"](features=features)
    *earlier, token = prompt
    for given in earlier:
        logits_after(given)
    for _ in range(most):
        token = int(logits_after(token).argmax())
        yield token
        if token == end:
            return


def main(package, path):
    from transformers import WhisperProcessor

    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} must have 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        rate = file.getframerate()
    processor = WhisperProcessor.from_pretrained(SOURCE)
    features = processor(frames.mean(1) / 32768, sampling_rate=rate, return_tensors="np").input_features
    tokenizer = processor.tokenizer
    prompt = tokenizer.convert_tokens_to_ids(PROMPT)
    tokens = transcribe(buildtool.load(package).context(), features, prompt, 440, tokenizer.eos_token_id)
    print(tokenizer.decode(list(tokens), skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
