"""Ordinary code, at every size that its dims allow."""

import itertools
import math

import pytest
import torch
from support.modules import compile_module
from torch import nn
from torch.nn import functional

from buildtool.errors import Error


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self, x, x.shape[1])


def chunks(_, x, n):
    x = functional.pad(x, (0, 0, 0, -n % 64)).reshape(2, -1, 64, 2, 2)
    return torch.einsum("bclhn,bcshn->bclsh", x, x)


def windows(self, x, n):
    return functional.pad(x, (0, 0, 0, -n % 8)).view(2, -1, 8, 4).softmax(2).flatten(1, 2)[:, :n]


def rounded(_, x, n):
    up, beyond = functional.pad(x, (0, 0, 1, (7 - (n + 1) % 7) % 7)), functional.pad(x, (0, 0, 0, 3 - 2 * n % 3))
    return up.view(2, -1, 7, 4).sum(2), beyond, x.new_ones(n + 5 - n % 5).view(-1, 5), x.new_ones(n + n % 4)


def patches(_, x, n):
    settings = {"kernel_size": (2, 3), "stride": (2, 2), "padding": (0, 1)}
    return functional.fold(functional.unfold(x[None], **settings).sin(), (n, 4), **settings)


def resized(self, x, n):
    return functional.interpolate(x.mT, scale_factor=0.7, mode="linear")


def constant_in_torch(_, x, n):
    """Each of these reads its sizes as plain integers."""
    pooled = functional.max_pool1d(x.mT, 3, 2, 1, 2, ceil_mode=True), torch.max_pool1d(x[0].T, [2])
    taken = x.take_along_dim(x[:1].argsort(1), 1), torch.take_along_dim(x, x[0, :, :2].argsort(0))
    grids = (functional.affine_grid(x[:, :2, :3], [2, 1, n - 3, n], corners) for corners in (False, True))
    products = torch.kron(x[0], x[:, :2, :3]), torch.linalg.multi_dot([x[0].T, x[1], x[0, 0]])
    return *pooled, *taken, *grids, *products, functional.one_hot(x.argmax(1), n)


def branching(self, x, n):
    return self.layer(x)[:, -20:] * 2 if n > 30 else self.layer(x[:, 1:] + x[:, :-1]) if n % 2 else x.sum(1, True)


@pytest.mark.parametrize(
    ("function", "low", "graphs"),
    [
        (lambda self, x, n: self.layer(x[:, :16]) + x[:, -16:], 1, 1),
        (windows, 1, 1),
        (chunks, 1, 1),
        (rounded, 1, 1),
        (lambda _, x, n: (x.new_ones(math.ceil(n / 6) * 6), x.new_ones(math.floor((n + 9) / 4))), 1, 1),
        (lambda _, x, n: (torch.as_tensor([(n, 2), (3, n // 2)]).prod(1), x / x.new_tensor([n, 1, 2, n])), 1, 1),
        (patches, 2, 1),
        (lambda _, x, n: x * max((n + 2) / (n + 1), 1.0), 1, 1),
        (lambda _, x, n: x.topk(int(float(n) * 0.7), 1)[0], 2, 1),
        (lambda _, x, n: (x[:, : math.ceil(n * 0.1)], n, n / 3), 1, 1),
        (lambda _, x, n: x[:, : int(math.sqrt(n))] * 2, 1, 1),
        (resized, 2, 1),
        (constant_in_torch, 5, 1),
        (lambda _, x, n: (functional.avg_pool1d(x.mT, n), functional.max_pool2d(x, (n // 2, 2))), 2, 1),
        (
            lambda self, x, n: functional.conv1d(
                x.mT, self.layer.weight[..., None].repeat(1, 1, 3), padding=n // 4 + 1
            ),
            1,
            1,
        ),
        (lambda self, x, n: (self.layer(x).softmax(1), x.sum(1), torch.cat([x, x.new_ones(2, 1, 4)], 1).amax(1)), 0, 1),
        (branching, 1, 3),
    ],
)
def test_every_size_matches_eager(tmp_path, function, low, graphs):
    model = Model(function)
    built = compile_module(model, tmp_path, {"x": ("float32", [2, "n", 4])}, {"n": (low, 200)})
    library = built.model
    for n in range(low, 201):
        found, expected = library(x := torch.randn(2, n, 4)), model(x)
        for ours, theirs in zip(found.values(), expected if isinstance(expected, tuple) else [expected], strict=True):
            torch.testing.assert_close(ours, torch.as_tensor(theirs, dtype=ours.dtype), atol=1e-4, rtol=1e-4)
    assert len(built.program.entries[0].graphs) == graphs


def test_graphs_are_tuned_and_run_on_both_back_ends(tmp_path, target):
    inputs, options = {"x": ("float32", [2, "n", 4])}, {"timed": target == "cpu", "target": target}
    built = compile_module(Model(branching), tmp_path, inputs, {"n": 40}, precision="bf16", **options)
    built.assert_matches_eager()


def test_a_shape_may_hold_a_product(tmp_path):
    class Tokens(nn.Module):
        def forward(self, tokens, image):
            return tokens[1:].view(*image.shape, 3) * image[..., None] + tokens[0]

    inputs = {"tokens": ("float32", ["h*w + 1", 3]), "image": ("float32", ["h", "w"])}
    library = compile_module(Tokens(), tmp_path, inputs, {"h": 5, "w": 6}).model
    for h, w in itertools.product(range(1, 6), range(1, 7)):
        given = torch.randn(h * w + 1, 3), torch.randn(h, w)
        torch.testing.assert_close(library(*given)["output_0"], Tokens()(*given))
    with pytest.raises(Error, match=r"has size 8 on axis 0, but h\*w\+1 is 7"):
        library(torch.ones(8, 3), torch.ones(2, 3))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_an_image_of_any_size_is_shrunk_with_long_filters(tmp_path, dtype):
    class Shrink(nn.Module):
        def forward(self, x):
            return functional.interpolate(x, (6, 9), mode="bicubic", antialias=True)

    library = compile_module(Shrink(), tmp_path, {"x": (dtype, [1, 2, "h", "w"])}, {"h": (2, 200), "w": (2, 200)}).model
    for size in (2, 3), (6, 9), (15, 17), (33, 16), (200, 131):
        x = (torch.rand(1, 2, *size) * 255).to(getattr(torch, dtype))
        exactly = {"atol": 0, "rtol": 0} if dtype == "uint8" else {"atol": 255e-5, "rtol": 0}
        torch.testing.assert_close(library(x)["output_0"], Shrink()(x), **exactly)


def test_forty_reshapes_and_transposes(tmp_path, target):
    """Their index has shared parts, so anything that walks it as a tree would never end."""

    def shuffled(_, x, n):
        for number in range(40):
            x = x.reshape(-1, 2 + number % 2, 12 // (2 + number % 2)).transpose(1, 2).reshape(-1, 12) + 1
        return x

    compile_module(
        Model(shuffled), tmp_path, {"x": ("float32", ["n", 12])}, {"n": 8}, target=target
    ).assert_matches_eager()
