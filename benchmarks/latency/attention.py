"""Times attention alone on a GPU, in bf16, beside each of PyTorch's fused back ends.

    python benchmarks/latency/attention.py --sizes 64 128

Every case has 16,384 tokens and heads that add up to 1,024 channels, so a longer sequence means a smaller batch.
Each side is replayed from a CUDA graph, which compares the kernels, and also called from Python.
"""

import argparse
import functools
import itertools
import json
from pathlib import Path

import torch
from checking import is_wrong, relative_error
from timing import measure, replayed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import buildtool
from buildtool.package.accuracy import TIMES_EAGER

TOKENS, CHANNELS = 16384, 1024
PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


class Attention(torch.nn.Module):
    """Takes and returns [batch, length, heads, size], as a transformer's layer does."""

    def forward(self, query, key, value, causal):
        heads = (x.transpose(1, 2) for x in (query, key, value))
        return scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2)


def with_backend(backend, *inputs):
    with sdpa_kernel(backend):
        return Attention()(*inputs)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 1024, 4096])
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 128], help="of a head")
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/attention"))
    parser.add_argument("--build-only", action="store_true")
    options = parser.parse_args()

    cases = {
        f"size{size}_length{length}{'_causal' * causal}": ([TOKENS // length, length, CHANNELS // size, size], causal)
        for size, length, causal in itertools.product(options.sizes, options.lengths, (False, True))
    }
    entries = {
        name: {
            "method": "forward",
            "inputs": {part: {"dtype": "bfloat16", "shape": shape} for part in ("query", "key", "value")}
            | {"causal": {"value": causal}},
        }
        for name, (shape, causal) in cases.items()
    }
    recipe = {"name": "attention", "model": {"python": f"{Path(__file__).resolve()}:Attention"}, "entries": entries}
    options.folder.mkdir(parents=True, exist_ok=True)
    recipe |= {"target": "cuda", "precision": "bf16", "verify": {"skip": True}}  # the GPU compares with eager, below
    (options.folder / "recipe.yaml").write_text(json.dumps(recipe))
    buildtool.build(options.folder / "recipe.yaml", output=options.folder, build_dir=options.folder / "build")
    model = buildtool.load(options.folder / "attention-0.1.0")

    failed = False
    for name, (shape, causal) in {} if options.build_only else cases.items():
        inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
        ours = functools.partial(model.context().entries[name], *inputs)
        expected = Attention()(*(x.float() for x in inputs), causal)
        error = relative_error(ours()["output_0"], expected)
        failed |= is_wrong(name, error, TIMES_EAGER * relative_error(Attention()(*inputs, causal), expected))
        peers = {peer: replayed(functools.partial(with_backend, each, *inputs, causal)) for peer, each in PEERS.items()}
        times = measure({"buildtool": replayed(ours), **peers}, "cuda", 0.05)
        best = min(peers, key=times.get)
        with sdpa_kernel(PEERS[best]):
            called = measure({"buildtool": ours, best: functools.partial(Attention(), *inputs, causal)}, "cuda", 0.05)
        figures = (
            f"{how} {1e6 * each['buildtool']:6.1f} us, {best} {1e6 * each[best]:6.1f}, "
            f"{each[best] / each['buildtool']:.2f}x"
            for how, each in (("replayed", times), ("called", called))
        )
        print(f"{name:26} {';  '.join(figures)};  error {error:.1e}", flush=True)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
