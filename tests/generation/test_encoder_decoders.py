"""Encoder-decoders: an encoder runs once for each sequence, and leaves its keys in the same pool of pages."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import buildtool
from buildtool import Error
from buildtool.loader import GenerationError
from generation.models import generating, small, tokens
from generation.test_sequences import with_cache_of

ROOT = Path(__file__).parents[2]
SOURCES = [tokens(count, count) for count in (1, 9, 32, 33, 70, 4, 17)]
ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": None, "head_dim": None, "intermediate_size": None}
BART = ONE_LAYER | {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
BART |= {"init_std": 0.5, "decoder_start_token_id": 1, "tie_word_embeddings": False}


@pytest.fixture(scope="module", params=["cpu", *["sm_90"] * torch.cuda.is_available()])
def t5(request, tmp_path_factory):
    model = small("t5", **ONE_LAYER, d_kv=8, d_ff=32, num_decoder_layers=2, decoder_start_token_id=0)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight), False)  # or it repeats one token
    return generating(model, tmp_path_factory.mktemp("t5"), 80, max_encoder_length=70, target=request.param)


def greedy(t5, source, prompt, count):
    inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([[0, *prompt]])}
    inputs["use_cache"] = False  # transformers gives the cache only as many layers as the encoder has
    return t5.module.generate(**inputs, max_new_tokens=count, eos_token_id=None)[0, -count:].tolist()


@pytest.fixture(scope="module")
def expected(t5):
    found = [greedy(t5, source, [], 36) for source in SOURCES]
    assert len({tuple(each) for each in found}) == len(found)
    return found


def test_the_gate_passes(t5):
    assert t5.assert_matches_eager()["verified"]


def test_greedy_tokens_equal_those_of_transformers(t5, expected):
    model, settings = t5.model, {"max_new_tokens": 36, "stop": []}
    assert model.generate(input_ids=SOURCES, **settings) == expected
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, SOURCES)), batch_first=True)
    assert model.generate(input_ids=padded, attention_mask=padded != 0, **settings) == expected
    assert model.generate([[7, 8], [0, 7, 8]], 5, input_ids=[SOURCES[1]] * 2) == [greedy(t5, SOURCES[1], [7, 8], 5)] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda source: list(model.stream(input_ids=source, **settings)), SOURCES)) == expected


def test_forks_and_truncations_keep_what_was_encoded(t5):
    def assert_follows(found, ids):
        inputs = {"input_ids": torch.tensor([SOURCES[3]]), "decoder_input_ids": torch.tensor([ids])}
        np.testing.assert_allclose(found, t5.module(**inputs).logits[0, -1], atol=2e-4)

    model, ids = t5.model, tokens(40)
    with model.sequence(input_ids=SOURCES[3]) as first:
        assert_follows(first.append(ids), ids)
        second = first.fork()
        first.truncate(0)
        assert_follows(first.append([5]), [5])
    model.sequence(input_ids=SOURCES[4]).append(tokens(70))  # takes any pages that were freed
    second.truncate(33)
    assert_follows(second.append([6, 7]), [*ids[:33], 6, 7])


def test_a_failure_is_one_inputs_alone(t5, expected):
    sources = [SOURCES[0], tokens(71), [99], [], SOURCES[1]]
    with pytest.raises(GenerationError, match=r"prompt 1: input_ids has 71 tokens.* which is 70") as caught:
        t5.model.generate(input_ids=sources, max_new_tokens=36, stop=[])
    assert caught.value.results == [expected[0], [], [], [], expected[1]]
    model = with_cache_of(t5, 64)
    with pytest.raises(Error, match="the KV cache is full"):
        model.sequence(input_ids=SOURCES[4])
    assert list(model.stream(input_ids=SOURCES[2], max_new_tokens=9, stop=[])) == expected[2][:9]


def test_more_inputs_than_the_cache_holds_wait_their_turn(t5, expected):
    found = with_cache_of(t5, 3 * 96).generate(input_ids=SOURCES[:3] * 5, max_new_tokens=36, stop=[])
    assert found == expected[:3] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1]]}, "give its encoder's input by name: input_ids="),
        ({"input_features": [[1]]}, "no argument 'input_features'; the encoder takes input_ids"),
        ({"input_ids": [1, 2]}, "row 0 of input_ids must be a list of token ids"),
        ({"input_ids": [[1], [2]], "prompts": [[1]]}, "2 rows for 1 prompts"),
        ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 0, 1]]}, "zeros only at the ends"),
    ],
)
def test_a_bad_argument_is_named(t5, arguments, message):
    with pytest.raises(Error, match=message):
        t5.model.generate(**arguments)


def test_cross_attention_on_a_gpu(tmp_path):
    """Triton's interpreter has time only for the shortest case and the fullest."""
    library = generating(small("bart", **BART), tmp_path, 8, 2, max_encoder_length=40, target="sm_90")
    library.assert_matches_eager(slice(None) if torch.cuda.is_available() else slice(0, 3, 2))


def test_the_shipped_whisper_recipe(project):
    sizes = {"num_mel_bins": 8, "max_source_positions": 37, "max_target_positions": 24}
    eager = small("whisper", **BART, **sizes, begin_suppress_tokens=None)
    features = torch.randn(2, 8, 74)

    def greedy():
        inputs = {"input_features": features, "decoder_input_ids": torch.tensor([[1, 5]] * 2), "eos_token_id": None}
        return transformers.GenerationMixin.generate(eager, **inputs, max_new_tokens=12)[:, 2:].tolist()

    unruled = greedy()
    eager.generation_config.update(begin_suppress_tokens=unruled[0][:1], suppress_tokens=unruled[1][2:4])
    eager.generation_config._from_model_config = False
    eager.save_pretrained("checkpoint")
    project.fields = {"extends": str(ROOT / "recipes/whisper.yaml"), "model": {"huggingface": "checkpoint"}}
    project.set(autotune="off")
    package = Path(project.package()).resolve()
    model = buildtool.load(package)
    assert model.generate([[1, 5]] * 2, 12, input_features=features, stop=[]) == greedy() != unruled
    with pytest.raises(Error, match=r"input_features must be floats of shape \[8, 74\]"):
        model.sequence(input_features=features[0, :, :9])

    timed = json.loads(project.cli("bench", package, "--seconds", "0.01", "--profile", "--json").out)
    assert timed["tokens_per_second"] > 0 < timed["seconds_to_first_token"]

    program = [ROOT / "examples/generate/transcribe.c", f"-I{package}/include", f"-L{package}", "-lwhisper"]
    subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", *program, "-o", "transcribe"], check=True)
    command = ["env", f"LD_LIBRARY_PATH={package}", "./transcribe", package / "whisper.weights.safetensors", "5"]
    printed = subprocess.run(command, check=True, capture_output=True, input=features[0].numpy().tobytes()).stdout
    assert list(map(int, printed.split())) == list(model.stream([5], input_features=features[0]))
