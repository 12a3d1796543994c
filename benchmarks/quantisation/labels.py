"""How many of a pretrained classifier's top-1 labels survive calibrated int8. It needs scikit-image.

    python benchmarks/quantisation/labels.py resnet50.a1_in1k [--nncf]

The images are crops of scikit-image's photographs. Those for calibration come from other photographs than the rest.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
from PIL import Image
from torchvision import transforms

import buildtool

CALIBRATING = "rocket", "immunohistochemistry", "camera", "coins", "grass", "stereo_motorcycle"
MEASURED = "astronaut", "chelsea", "coffee", "hubble_deep_field", "brick", "clock", "gravel", "retina"


def crops(model, names, count):
    config = model.pretrained_cfg
    steps = transforms.RandomResizedCrop(224, (0.3, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    crop = transforms.Compose([*steps, transforms.Normalize(config["mean"], config["std"])])
    arrays = (getattr(skimage.data, name)() for name in names)
    photographs = [Image.fromarray(each[0] if isinstance(each, tuple) else each).convert("RGB") for each in arrays]
    return torch.stack([crop(photograph) for photograph in photographs for _ in range(count)])


def with_nncf(model, calibrating):
    sys.modules["openvino_telemetry"] = None  # which makes OpenVINO use its silent stub
    import nncf
    import openvino

    converted = openvino.convert_model(model, example_input=calibrating[:1], input=list(calibrating[:1].shape))
    quantised = nncf.quantize(converted, nncf.Dataset([image[None].numpy() for image in calibrating]))
    compiled = openvino.compile_model(quantised, "CPU")
    return lambda image: compiled(image)[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--nncf", action="store_true", help="also quantise it with OpenVINO's NNCF")
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/labels"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    model = timm.create_model(options.model, pretrained=True).eval()
    torch.manual_seed(0)
    calibrating, measured = crops(model, CALIBRATING, 12), crops(model, MEASURED, 25)
    for number, batch in enumerate(calibrating.split(12)):
        np.savez(options.folder / f"real-{number}.npz", x=batch.numpy())
    recipe = {
        "name": "model",
        "model": {"timm": options.model},
        "inputs": {"x": {"dtype": "float32", "shape": [1, 3, 224, 224]}},
        "outputs": ["logits"],
        "precision": "int8",
        "calibration": [f"real-{number}.npz" for number in range(len(CALIBRATING))],
        "autotune": "off",
    }
    (options.folder / "recipe.yaml").write_text(json.dumps(recipe))
    places = {"output": options.folder / "dist", "build_dir": options.folder / "build"}
    built = buildtool.load(buildtool.build(options.folder / "recipe.yaml", **places).packages[0].path)
    contenders = {"buildtool": lambda image: built(x=image)["logits"]}
    contenders |= {"NNCF": with_nncf(model, calibrating)} if options.nncf else {}
    expected = torch.cat([model(batch) for batch in measured.split(20)])
    for name, run in contenders.items():
        found = torch.cat([torch.as_tensor(run(image[None].numpy())) for image in measured])
        same, error = found.argmax(1) == expected.argmax(1), (found - expected).norm() / expected.norm()
        print(f"{name}: {int(same.sum())} of {len(same)} labels; the logits are off by {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
