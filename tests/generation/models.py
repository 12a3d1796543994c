"""Small language models, and their packages."""

import torch
import transformers
from support.modules import compile_module

from buildtool.compiler.frontend.loading.hub import generating_class
from buildtool.compiler.frontend.loading.weights import perturb
from buildtool.compiler.frontend.request import GenerateRequest

VOCABULARY = 99
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # so that attention is sharp, and greedy tokens vary
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def small(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{k: v for k, v in (SMALL | settings).items() if v is not None})
    model = getattr(transformers, generating_class(config)).from_config(config, dtype=torch.float32)
    perturb(model)
    return model.eval().requires_grad_(False)


def generating(model, folder, max_length, max_sequences=3, max_encoder_length=None, **options):
    request = GenerateRequest(max_length, max_sequences, max_encoder_length)
    return compile_module(model, folder, {}, generate=request, **options)


def tokens(count, seed=0):
    return torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
