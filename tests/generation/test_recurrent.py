"""Hybrids, whose recurrent layers keep a state for each sequence."""

import inspect

import numpy as np
import pytest
import torch
import transformers

from buildtool import Error
from buildtool.loader import GenerationError
from generation.models import generating, small, tokens
from generation.test_requests import greedy
from generation.test_sequences import assert_follows, with_cache_of

pytestmark = pytest.mark.skipif(
    "cache_position" in inspect.signature(transformers.BambaForCausalLM.forward).parameters,
    reason="this transformers' recurrent layers branch on cache_position, and are refused",
)
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 24, "mamba_d_state": 8, "mamba_chunk_size": 16, "attn_layer_indices": [1]}
PROMPTS = [tokens(count, count) for count in (1, 31, 32, 33, 70, 5)]


@pytest.fixture(scope="module", params=["cpu", *["sm_90"] * torch.cuda.is_available()])
def hybrid(request, tmp_path_factory):
    return generating(small("bamba", **MAMBA), tmp_path_factory.mktemp("bamba"), 200, target=request.param)


def test_the_gate_passes(hybrid):
    assert hybrid.assert_matches_eager()["verified"]


def test_greedy_tokens_equal_those_of_transformers(hybrid):
    expected = [greedy(hybrid, prompt, 12) for prompt in PROMPTS]
    assert hybrid.model.generate(PROMPTS, 12, stop=[]) == expected
    with pytest.raises(GenerationError, match="prompt 1: the KV cache is full") as caught:
        with_cache_of(hybrid, 64).generate([PROMPTS[0], PROMPTS[4], PROMPTS[5]], 12, stop=[])
    assert caught.value.results == [expected[0], [], expected[5]]


def test_random_appends_and_forks_keep_states_apart(hybrid):
    model, random = hybrid.model, np.random.default_rng(0)
    live = [(model.sequence(), [])]
    for turn in range(40):
        sequence, ids = live[random.integers(len(live))]
        match 1 if len(ids) > 120 else random.integers(5):
            case 0:
                live.append((sequence.fork(), list(ids)))
            case 1:
                ids.clear()
                sequence.truncate(0)
            case 2:
                new = tokens(len(live), turn)
                for (_, own), token, row in zip(live, new, model.step([each for each, _ in live], new), strict=True):
                    own.append(token)
                    assert_follows(row, hybrid, own)
            case _:
                ids += (new := tokens(random.integers(1, 70), turn))
                assert_follows(sequence.append(new, all_logits=turn % 2 == 0), hybrid, ids)
    assert len(live) > model.generation.max_sequences


def test_truncation_is_refused_and_changes_nothing(hybrid):
    assert hybrid.model.generation.is_recurrent
    sequence = hybrid.model.sequence()
    sequence.append([4, 5, 6])
    with pytest.raises(Error, match="cannot keep 2 of 3 tokens, since the model's recurrent layers cannot go back"):
        sequence.truncate(2)
    sequence.truncate(3)
    assert_follows(sequence.append([7]), hybrid, [4, 5, 6, 7])


def test_convolutional_layers_on_a_gpu(tmp_path):
    """Triton's interpreter has time only for the shortest case and the fullest."""
    model = small("lfm2", layer_types=["conv", "full_attention"], num_attention_heads=2, block_auto_adjust_ff_dim=False)
    library = generating(model, tmp_path, max_length=12, max_sequences=2, target="sm_90")
    library.assert_matches_eager(slice(None) if torch.cuda.is_available() else slice(0, 3, 2))
