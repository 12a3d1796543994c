"""DETR with its preprocessing and postprocessing, from an image's bytes to its final boxes."""

import torch
from torch.nn import functional
from torchvision import ops
from transformers import AutoModelForObjectDetection


class Detector(torch.nn.Module):
    def __init__(self, source="facebook/detr-resnet-50", longest=800, threshold=0.7):
        super().__init__()
        self.model = AutoModelForObjectDetection.from_pretrained(source)
        self.longest, self.threshold = longest, threshold
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1) * 255)
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1) * 255)

    def forward(self, image):
        """`image` is [height, width, RGB]. Boxes are its pixels' left, top, right and bottom, the surest first."""
        height, width, _ = image.shape
        size = [max(side * self.longest // max(height, width), 64) for side in (height, width)]
        resized = functional.interpolate(image.permute(2, 0, 1)[None], size, mode="bilinear", antialias=True)
        found = self.model((resized - self.mean) / self.deviation)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        corners = ops.box_convert(found.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
        boxes = corners * torch.where(torch.arange(4) % 2 == 0, width, height)
        sure = scores > self.threshold
        boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
        kept = ops.batched_nms(boxes, scores, labels, 0.7)
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}
