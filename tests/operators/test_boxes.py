"""torchvision's operators for detection, and resizing of bytes."""

import itertools

import pytest
import torch
from support.modules import compile_module
from torch import nn
from torch.nn import functional

from operators.checking import check, randint, randn

ops = pytest.importorskip("torchvision.ops")


def boxes_in(count, size, seed=0):
    corners = randn(count, 4, seed=seed).abs() * size / 3
    return torch.cat([corners[:, :2] - 2, corners[:, :2] + corners[:, 2:]], 1)


def test_nms_with_ties_and_overlaps_at_the_threshold(target):
    def calls(count):
        return [boxes_in(count, 12).round(), randn(count).round(decimals=1)]

    counts = (70, 2, 64, 129, *[900] * (target == "cpu"))
    dynamic, dims = [{0: "n"}] * 2, {"n": (2, 1000)}
    check(lambda *given: ops.nms(*given, 0.2), *map(calls, counts), target=target, dynamic=dynamic, dims=dims)


class Detections(nn.Module):
    def forward(self, corners, scores, classes):
        sure = scores > 0.2
        boxes = torch.cat([corners[:, :2], corners[:, :2] + corners[:, 2:].abs() + 1], 1)[sure]
        kept = ops.batched_nms(boxes, scores[sure], classes[sure], 0.4)[:300]
        return boxes[kept], classes[sure][kept]


def test_batched_nms_of_the_boxes_that_data_chooses(tmp_path):
    inputs = {"corners": ("float32", ["n", 4]), "scores": ("float32", ["n"]), "classes": ("int64", ["n"], (0, 5))}
    built = compile_module(Detections(), tmp_path, inputs, {"n": 4000})
    built.assert_matches_eager()
    found = built.model(corners=randn(5, 4), scores=torch.zeros(5), classes=randint(0, 3, 5))
    assert [len(each) for each in found.values()] == [0, 0]


def test_pooling_of_regions(target):
    def pooled(x, boxes):
        regions = torch.cat([(torch.arange(len(boxes)) % 2)[:, None], boxes], 1)
        aligned = (ops.roi_align(x, regions, (2, 3), 0.5, *each) for each in ((2, False), (-1, True), (0, False)))
        return *aligned, ops.roi_pool(x, regions, (3, 2), 0.5)

    boxes = torch.cat([boxes_in(6, 20), torch.tensor([[3.0, 3, 3, 3], [-9, -9, -5, -5], [5, 5, 1, 1], [0, 0, 40, 40]])])
    check(pooled, [randn(2, 5, 9, 11), boxes], target=target)


def test_deformable_convolution(target):
    def convolved(x, offsets, mask, weight, bias):
        plain = ops.deform_conv2d(x, offsets[:, :12], weight.repeat(1, 2, 1, 1), None, (2, 1), (1, 1), (1, 2))
        return plain, ops.deform_conv2d(x, offsets, weight, bias, (2, 1), (1, 1), (1, 2), mask)

    inputs = randn(2, 12, 7, 6), randn(2, 36, 4, 6) * 2, randn(2, 18, 4, 6), randn(8, 6, 3, 2), randn(8)
    check(convolved, list(inputs), target=target)


def test_bytes_are_resized_exactly_as_in_eager(target):
    def resized(x):
        ways = itertools.product(((7, 23), (17, 5)), ("bilinear", "bicubic"), (False, True))
        found = [functional.interpolate(x, size, mode=mode, antialias=smooths) for size, mode, smooths in ways]
        return *found, functional.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True)

    check(resized, [randint(0, 256, 1, 3, 17, 13).byte()], target=target)
