"""The released wrappers, which keep a KV cache as state and have several entries, over small random checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import torch

import buildtool
from buildtool.compiler.frontend.loading.weights import perturb
from operators.checking import randn

transformers = pytest.importorskip("transformers")
WRAPPERS = Path(__file__).parent / "wrappers"


def package_of(project, recipe, model):
    perturb(model.eval())
    model.save_pretrained("checkpoint")
    settings = ["--set", f"model.args.source={Path('checkpoint').resolve()}", "--set", "autotune=off"]
    assert project.cli("build", str(WRAPPERS / f"{recipe}.yaml"), *settings).status == 0
    return buildtool.load(f"dist/{recipe}-1.0.0")


@torch.no_grad()
def greedy(logits_of, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(torch.tensor([tokens]))[0, -1].argmax()))
    assert len(set(tokens)) > count // 2, "the tokens vary enough to show a stale cache"
    return tokens[len(prompt) :]


def decoded(context, token):
    return context.entries["decode"](token=np.array([[token]]))["logits"]


def continued(context, logits, count):
    tokens = [int(logits.argmax())]
    while len(tokens) < count:
        tokens.append(int(decoded(context, tokens[-1]).argmax()))
    return tokens


def test_prefill_and_decode(project):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config)
    context = package_of(project, "smollm2", model).context()
    for prompt in ([5, 900, 17, 40_000, 3], [77]):
        logits = context.entries["prefill"](ids=np.array([prompt]))["logits"]
        assert continued(context, logits, 12) == greedy(lambda ids: model(ids).logits, prompt, 12)
    with pytest.raises(buildtool.Error, match="out of range for a size of 512"):
        continued(context, logits, 513)


def test_encode_and_decode(project):
    torch.manual_seed(0)
    parts = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in parts.items()}
    config = transformers.WhisperConfig(d_model=16, init_std=0.5, tie_word_embeddings=False, **sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    context = package_of(project, "whisper", model).context()
    for features in (randn(1, 80, 3000), randn(1, 80, 3000, seed=1) + 1):
        expected = greedy(lambda ids, audio=features: model(audio, decoder_input_ids=ids).logits, [9, 4], 8)
        context.entries["encode"](features=features)
        decoded(context, 9)
        assert continued(context, decoded(context, 4), 8) == expected
