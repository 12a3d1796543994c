"""The language models that generation.py times, and its peers."""

import json
import subprocess
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from timing import replayed
from torch.nn import functional

_FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SHAPES = {
    "llama-8b": ((4096, 14336, 32, 32, 8), 128256),
    "llama-1b": ((2048, 8192, 16, 32, 8), 128256),
    "smollm2-135m": ((576, 1536, 30, 9, 3), 49152),
    "smollm2-360m": ((960, 2560, 32, 15, 5), 49152),
}
MAX_LENGTH = 8192
_POOL, _IN_A_SHARD = 1 << 20, 36


def save(name, folder, **changes):
    """With seeded random weights, so that no hub is needed. It holds one shard at a time."""
    sizes, vocabulary = SHAPES[name]
    shared = {"vocab_size": vocabulary, "max_position_embeddings": MAX_LENGTH, "tie_word_embeddings": "8b" not in name}
    config = transformers.LlamaConfig(**dict(zip(_FIELDS, sizes, strict=True)) | shared | changes, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in transformers.LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(_POOL)).bfloat16()

    def drawn(shape):
        """Each row is a stretch of one pool, which is far quicker than drawing them all."""
        if len(shape) == 1:
            return (0.75 + torch.rand(shape) / 2).bfloat16()
        return pool.unfold(0, shape[1], 1).index_select(0, torch.randperm(_POOL - shape[1])[: shape[0]])

    shards = {key: f"model-{number // _IN_A_SHARD}.safetensors" for number, key in enumerate(shapes)}
    for shard in dict.fromkeys(shards.values()):
        save_file({key: drawn(shapes[key]) for key in shapes if shards[key] == shard}, Path(folder, shard))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def load(source, dtype, device):
    """It is widened on the device, which spares the host a copy."""
    is_wide = dtype == torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto" if is_wide else dtype).to(device)
    return (model.float() if is_wide else model).eval()


def next_logits(model, tokens):
    return model(tokens.to(model.device), use_cache=False, logits_to_keep=1).logits[:, 0].float()


def _attend_to_cache(layer, query, key, value, mask, scaling, **_):
    """The cache is exactly as long as the context, which spares the peer a mask and any unused keys."""
    if is_prompt := query.shape[2] > 1:
        layer.keys, layer.values = (functional.pad(each, (0, 0, 0, 1)).contiguous() for each in (key, value))
    else:
        layer.keys[:, :, -1:], layer.values[:, :, -1:] = key, value
        key, value = layer.keys, layer.values
    found = functional.scaled_dot_product_attention(
        query, key, value, None, 0, is_prompt, scale=scaling, enable_gqa=True
    )
    return found.transpose(1, 2), None


def torch_compile_step(model, tokens):
    """The step for the last of `tokens` as a CUDA graph, and its logits."""
    transformers.AttentionInterface.register("static_cache", _attend_to_cache)
    model.set_attn_implementation("static_cache")
    next_logits(model, tokens[:, :-1])
    last = tokens[:, -1:].contiguous().cuda()
    positions = torch.full_like(last, tokens.shape[1] - 1)

    @torch.compile(fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
    def step(last, positions):
        return model(last, position_ids=positions, use_cache=False).logits[:, 0]

    logits = step(last, positions).float()
    return replayed(lambda: step(last, positions)), logits


def llama_bench(program, gguf, threads, prompt=0, new=0, context=0):
    """Seconds for each token of the prompt, or for each new one after `context`."""
    sizes = {"-t": threads, "-p": prompt, "-n": new, "-d": context, "-r": 3}
    command = [program, "-m", gguf, "-o", "json", *(str(part) for pair in sizes.items() for part in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return 1 / sorted(result["samples_ts"])[1]
