"""Seeded random models: a few operators at a time, over tensors with dynamic sizes."""

import random

import torch
import torch.nn.functional as F

DIMS = {"a": (1, 40), "b": (1, 70)}
_TRACED = {"a": 5, "b": 7}
_MOST_ELEMENTS = 3000  # at the traced sizes


def _other_axis(x, axis):
    return (axis + 1) % x.dim()


def _changed_in_place(x, y, axis, n):
    fresh = x + 1
    fresh.select(axis, -1).mul_(n)
    fresh.transpose(axis, 0).sub_(y.mean())
    return fresh


def _positions(x, axis, n):
    return (torch.arange(x.shape[axis] + n) * 7 - 11) % x.shape[axis]


def _attention(x, y, axis, n):
    rows = x.reshape(1, -1, x.shape[-1], 1) * torch.linspace(-1, 1, 3 + n)
    return F.scaled_dot_product_attention(rows, rows.flip(2), rows.cos(), is_causal=n > 1).sum(-1).reshape(x.shape)


def _convolution(x, y, axis, n):
    weight = torch.arange(12.0).sin().reshape(4, 1, 3)
    return F.conv1d(x.reshape(-1, 1, x.shape[-1]), weight, stride=n, padding=2)


def _product(x, y, axis, n):
    rows = x if x.dim() > 1 else x[None]
    return rows.mT @ rows.tanh() / rows.shape[-2]


def _linear(x, y, axis, n):
    wide = x.unsqueeze(-1) * torch.linspace(-1, 1, 6)
    return F.linear(wide, torch.arange(6.0 * n).cos().reshape(n, 6)).relu().flatten(-2)


def _one_row(x, y, axis, n):
    row = x.mean(axis).reshape(1, -1)
    weight = (torch.arange(1.0, 5 + n)[:, None] + torch.arange(row.shape[1])).cos() / row.shape[1]
    return F.linear(row * (row.square().mean() + 1).rsqrt(), weight)


# Each takes two earlier tensors, an axis of the first, and a number from 1 to 3. All are continuous, so that rounding
# cannot flip a result, and none lets values grow much.
STEPS = {
    "tanh": lambda x, y, axis, n: x.tanh() * n,
    "gelu": lambda x, y, axis, n: F.gelu(x),
    "clamp": lambda x, y, axis, n: x.clamp(-0.5, n),
    "square": lambda x, y, axis, n: x * x.sigmoid(),
    "add": lambda x, y, axis, n: x + y.mean(),
    "mirror": lambda x, y, axis, n: x - x.flip(axis) / 2,
    "outer": lambda x, y, axis, n: x.mean(axis).unsqueeze(-1) + y.flatten()[::2],
    "transpose": lambda x, y, axis, n: x.transpose(axis, _other_axis(x, axis)),
    "merge": lambda x, y, axis, n: x.transpose(0, axis).flatten(0, min(1, x.dim() - 1)),
    "reshape": lambda x, y, axis, n: x.transpose(axis, -1).reshape(x.shape),
    "expand": lambda x, y, axis, n: torch.stack([x, -x, x.cos()][: max(n, 2)], axis),
    "slice": lambda x, y, axis, n: x.repeat_interleave(2, axis).transpose(0, axis)[:: min(n, 2)],
    "select": lambda x, y, axis, n: x.select(axis, -1).unsqueeze(0),
    "roll": lambda x, y, axis, n: x.roll(n - 4, axis),
    "repeat": lambda x, y, axis, n: x.repeat_interleave(n, axis),
    "cat": lambda x, y, axis, n: torch.cat([x, x.sin(), x * 0.5][: max(n, 2)], axis),
    "pad": lambda x, y, axis, n: F.pad(x, (n, 1), value=0.5),
    "mask": lambda x, y, axis, n: x.masked_fill(torch.arange(x.shape[-1]) % 3 == n - 1, 0.25),
    "mean": lambda x, y, axis, n: x.mean(axis, keepdim=True),
    "centre": lambda x, y, axis, n: x - x.amax(axis, keepdim=True),
    "two sums": lambda x, y, axis, n: x.mean(axis, keepdim=True) * x.amin(_other_axis(x, axis), keepdim=True),
    "softmax": lambda x, y, axis, n: x.softmax(axis),
    "norm": lambda x, y, axis, n: x * (x.var(axis, correction=0, keepdim=True) + 1).rsqrt(),
    "cumsum": lambda x, y, axis, n: x.cumsum(axis) / x.shape[axis],
    "sort": lambda x, y, axis, n: x.sort(axis).values,
    "gather": lambda x, y, axis, n: x.index_select(axis, _positions(x, axis, n)),
    "scatter": lambda x, y, axis, n: x.index_add(axis, _positions(x, axis, 0) // n, x.tanh()),
    "pool": lambda x, y, axis, n: F.max_pool2d(x.reshape(1, -1, x.shape[-1]), 4, min(n, 2), 2),
    "product": _product,
    "in place": _changed_in_place,
    "attention": _attention,
    "convolution": _convolution,
    "linear": _linear,
    "one row": _one_row,
}


class RandomGraph(torch.nn.Module):
    def __init__(self, seed, length=10):
        super().__init__()
        self._chooser = chooser = random.Random(seed)
        self.shapes = [
            chooser.sample(["a", "b", chooser.choice([1, 2, 3, 16, 17])], chooser.randint(2, 3)) for _ in "xy"
        ]
        self.dynamic = [{at: size for at, size in enumerate(shape) if size in DIMS} for shape in self.shapes]
        self.dims = {name: DIMS[name] for each in self.dynamic for name in each.values()}
        self.examples = self.inputs(_TRACED)
        self.steps, tensors = [], list(self.examples)
        while len(self.steps) < length:
            first = max(chooser.randrange(len(tensors)) for _ in range(3))
            step = chooser.choice(list(STEPS)), first, chooser.randrange(len(tensors))
            step += chooser.randrange(tensors[first].dim()), chooser.randint(1, 3)
            result = self._apply_step(tensors, *step)
            if result.numel() <= _MOST_ELEMENTS and result.dim() <= 4:
                self.steps.append(step)
                tensors.append(result)
        unread = set(range(len(tensors))) - {step[1] for step in self.steps}
        self.returned = sorted(unread | {chooser.randrange(len(tensors))})

    @staticmethod
    def _apply_step(tensors, name, first, second, axis, number):
        return STEPS[name](tensors[first], tensors[second], axis, number)

    def inputs(self, sizes):
        generator = torch.Generator().manual_seed(self._chooser.randrange(1 << 30))
        return [torch.randn([sizes.get(size, size) for size in shape], generator=generator) for shape in self.shapes]

    def trials(self):
        """Inputs at the smallest sizes, and at two others."""
        others = [{"a": self._chooser.randint(1, a), "b": self._chooser.randint(1, b)} for a, b in ((20, 3), (4, 35))]
        return [self.inputs(sizes) for sizes in ({"a": 1, "b": 1}, *others)]

    def forward(self, *inputs):
        tensors = list(inputs)
        for step in self.steps:
            tensors.append(self._apply_step(tensors, *step))
        return [tensors[at] for at in self.returned]
