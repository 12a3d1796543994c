"""Builds the shipped recipes with their pretrained weights, and checks what a user would look at against eager.

    python benchmarks/pretrained.py
    python benchmarks/pretrained.py minilm sentiment --precisions int8 --sentences FILE

Every package has passed the accuracy gate before it is checked here. FILE has one sentence on each line.
Whisper's speech comes from the program espeak-ng, and the detector's photographs from scikit-image.
"""

import argparse
import io
import runpy
import subprocess
import wave
from itertools import takewhile
from operator import eq
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
import yaml

import buildtool

RECIPES = Path(__file__).parents[1] / "recipes"
EXAMPLES = Path(__file__).parents[1] / "examples/generate"
SENTENCES = [
    "A man is playing the guitar.",
    "What a tedious, overlong and joyless film.",
    "Wonderful!",
    "The train to the coast leaves at a quarter past nine, unless the line is flooded again.",
    "I expected to hate it, and ended up loving every minute.",
    "The soup was cold and the waiter was rude.",
    "Shares fell sharply after the company warned that profits would be lower than forecast.",
]


def batches(source, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for start in range(0, len(sentences), 16):
        padded = tokenizer(sentences[start : start + 16], padding=True, truncation=True, return_tensors="pt")
        yield {name: padded[name] for name in ("input_ids", "attention_mask")}


def embeddings(package, source, sentences):
    model, cosines = transformers.AutoModel.from_pretrained(source), []
    for inputs in batches(source, sentences):
        tokens = package(**inputs)["last_hidden_state"], model(**inputs).last_hidden_state
        cosines += torch.cosine_similarity(*((each * inputs["attention_mask"][..., None]).sum(1) for each in tokens))
    mean = float(sum(cosines) / len(cosines))
    return mean >= {"fp32": 0.999999, "int8": 0.99}.get(package.precision, 0.999), f"mean cosine {mean:.6f}"


def labels(package, source, sentences):
    model, same = transformers.AutoModelForSequenceClassification.from_pretrained(source), 0
    for inputs in batches(source, sentences):
        same += int((package(**inputs)["logits"].argmax(1) == model(**inputs).logits.argmax(1)).sum())
    return same >= len(sentences) * (0.97 if package.precision == "int8" else 1), f"{same} of {len(sentences)} labels"


def greedy_tokens(package, source, sentences):
    model, tokenizer = (
        kind.from_pretrained(source) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    same = total = 0
    for sentence in sentences[:3]:
        ids = tokenizer(sentence, return_tensors="pt").input_ids
        for _ in range(16):
            token = model(ids).logits[:, -1:].argmax(-1)
            same, total = same + int(package(ids)["logits"][0, -1].argmax() == token), total + 1
            ids = torch.cat([ids, token], 1)
    return same == total or package.precision != "fp32", f"{same} of {total} greedy tokens"


def same_tokens(package, found, expected):
    """Counts each sequence's tokens up to the first that differs."""
    same = sum(sum(takewhile(bool, map(eq, *pair))) for pair in zip(found, expected, strict=True))
    return found == expected or package.precision != "fp32", f"{same} of {sum(map(len, expected))} greedy tokens"


def completions(package, source, prompts):
    """The package takes the prompts together, and transformers' `generate()` one at a time."""
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    for ids in map(torch.tensor, prompts):
        whole = model.generate(ids[None], attention_mask=torch.ones_like(ids)[None], max_new_tokens=64, do_sample=False)
        expected.append(whole[0, len(ids) :].tolist())
    return same_tokens(package, package.generate(prompts, 64), expected)


def continuation(package, source, sentences):
    prompts = transformers.AutoTokenizer.from_pretrained(source)(sentences[:8]).input_ids
    results = greedy_tokens(package, source, sentences), completions(package, source, prompts)
    return results[0][0] and results[1][0], f"{results[0][1]} from forward, {results[1][1]} from generate"


def chat(package, source, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    chats = [[{"role": "user", "content": text}] for text in ("What is a compiler?", *sentences[:3])]
    return completions(package, source, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])


def translation(package, source, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    texts = [f"translate English to German: {sentence}" for sentence in sentences[:8]]
    expected = [model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=64)[0, 1:] for text in texts]
    found = package.generate(**tokenizer(texts, padding=True), max_new_tokens=64)
    return same_tokens(package, found, [tokens.tolist() for tokens in expected])


def spoken(sentence):
    """Samples at 16 kHz."""
    speech = subprocess.run(["espeak-ng", "--stdout", sentence], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(speech)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768
        scale = 16_000 / file.getframerate()
    return torch.nn.functional.interpolate(samples[None, None], scale_factor=scale, mode="linear")[0, 0].numpy()


def transcription(package, source, _):
    """Whisper's `generate()` leaves out the prompt and the stop token."""
    processor = transformers.WhisperProcessor.from_pretrained(source)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    waveforms = list(map(spoken, SENTENCES))
    features = processor(waveforms, sampling_rate=16_000, return_tensors="pt").input_features
    prompt = processor.tokenizer.convert_tokens_to_ids(runpy.run_path(EXAMPLES / "transcribe.py")["PROMPT"])
    settings = {"language": "en", "task": "transcribe", "max_new_tokens": 48}
    expected = [model.generate(row[None], **settings)[0].tolist() for row in features]
    if "log_mel" in package.entries:
        features = np.concatenate([package.entries["log_mel"](each[None])["input_features"] for each in waveforms])
    found = package.generate([prompt] * len(features), 48, input_features=features)
    return same_tokens(package, [[t for t in each if t not in package.generation.stop] for each in found], expected)


def logits(package, model, low):
    """The pictures are smooth blobs of colour, which give a pretrained model distinct logits."""
    coarse = torch.rand(3, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(coarse, 224, mode="bicubic").clamp(0, 1) * -2 * low + low
    expected = model(images)
    error = float((package(images)["logits"] - expected).norm() / expected.norm())
    limit = 1e-4
    if package.precision != "fp32":
        with torch.autocast("cpu"):
            limit = 3 * float((model(images) - expected).norm() / expected.norm())
    return error <= limit, f"logits off by {error:.1e} (limit {limit:.1e})"


def vit_logits(package, source, _):
    model = transformers.AutoModelForImageClassification.from_pretrained(source)
    return logits(package, lambda images: model(images).logits, -1)


def boxes(package, _source, _sentences):
    from skimage import data

    model, same, total, worst = runpy.run_path(RECIPES / "detector.py")["Detector"]().eval(), 0, 0, 0.0
    for photograph in (data.astronaut(), data.chelsea(), data.coffee(), data.stereo_motorcycle()[0]):
        found, expected = package(image := torch.tensor(photograph)), model(image)
        total += max(len(found["boxes"]), len(expected["boxes"]))
        if found["labels"].tolist() == expected["labels"].tolist():
            same += len(found["boxes"])
            worst = max(worst, *(found["boxes"] - expected["boxes"]).abs().flatten().tolist(), 0)
    is_right = 0 < same == total and worst < 0.05
    return is_right or package.precision != "fp32", f"{same} of {total} boxes, within {worst:.3f} pixels"


CHECKS = {
    "minilm": embeddings,
    "sentiment": labels,
    "gpt2": continuation,
    "resnet50": lambda package, source, _: logits(package, timm.create_model(source, pretrained=True).eval(), -2),
    "vit": vit_logits,
    "smollm2": chat,
    "flan-t5": translation,
    "whisper": transcription,
    "whisper-waveform": lambda package, *_: transcription(package, "openai/whisper-tiny", None),
    "detector": boxes,
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=list(CHECKS))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--sentences", type=Path)
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/pretrained"))
    options = parser.parse_args()
    sentences = options.sentences.read_text().splitlines() if options.sentences else SENTENCES

    failed = False
    for name in options.recipes:
        recipe = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
        source = recipe["model"].get("huggingface") or recipe["model"].get("timm")
        for precision in options.precisions:
            settings = [f"precision={precision}", *["generate={}"] * (name == "gpt2")]
            buildtool.build(
                RECIPES / f"{name}.yaml", output=options.folder, build_dir=options.folder / "build", settings=settings
            )
            release = options.folder / f"{name}-{recipe['version']}"
            passed, finding = CHECKS[name](buildtool.load(release, precision=precision), source, sentences)
            size = next(release.glob(f"*/{precision}/lib{name}.so")).stat().st_size
            print(
                f"{name:10} {precision:5} {'ok    ' if passed else 'FAILED'} {finding}; library {size / 1e3:.0f} kB",
                flush=True,
            )
            failed |= not passed
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
