"""buildtool and its peers. Each builds in a process of its own, and then loads as a function of no arguments."""

import copy
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import models
import torch
from safetensors.torch import save_file
from timing import make_inductor_take_turns

import buildtool

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MIXED = {"bf16+int8": {"default": "bf16", "overrides": [{"type": "Linear", "use": "int8"}]}}
CALIBRATED = {"int8-calibrated": "int8"} | {
    f"bf16+{kind}-calibrated": {"default": "bf16", "overrides": [{"module": "*", "use": kind}]}
    for kind in ("int8", "fp8")
}


@dataclass(frozen=True)
class Row:
    model: str
    precision: str
    batch: int
    length: int
    device: str
    threads: int
    target: str

    @property
    def label(self):
        return f"{self.model}-{self.precision}-b{self.batch}" + (
            f"-s{self.length}" if self.model in models.TEXT else ""
        )

    def inputs(self, cast=False):
        given = models.inputs(self.model, self.batch, self.length)
        dtype = DTYPES[self.precision] if cast else torch.float32
        return tuple(x.to(self.device, dtype if x.is_floating_point() else None) for x in given)

    def cast(self, model):
        return copy.deepcopy(model).to(self.device, DTYPES[self.precision])


class Eager:
    precisions = tuple(DTYPES)

    def build(self, row, folder):
        pass

    def load(self, row, folder, model):
        model, inputs = row.cast(model), row.inputs(cast=True)
        return lambda: model(*inputs)


class Buildtool:
    """Takes and returns float32 at any precision, where the PyTorch peers take and return the narrow dtype.

    A dynamic build serves all of a model's rows. It is tuned for length 128 and batch 1, and on a GPU a large batch.
    """

    precisions = (*DTYPES, "amp", "int8", *MIXED, *CALIBRATED)

    def __init__(self, dynamic=False, autotune="default"):
        self.dynamic, self.autotune = dynamic, autotune

    def build(self, row, folder):
        batch, length = ("batch", "seq") if self.dynamic else (row.batch, row.length)
        large = [] if row.device == "cpu" else [32 if row.model in models.TEXT else 64]
        dims = {"batch": {"max": 64, "tune": [1, *large]}}
        inputs = {"images": {"dtype": "float32", "shape": [batch, 3, 224, 224]}}
        if row.model in models.TEXT:
            dims["seq"] = {"max": 512, "tune": [128]}
            inputs = {
                "input_ids": {"dtype": "int64", "shape": [batch, length], "range": [0, models.VOCABULARY]},
                "attention_mask": {"dtype": "int64", "shape": [batch, length]},
            }
        recipe = {
            "name": row.model,
            "model": {"python": f"{models.__file__}:make", "args": {"name": row.model}},
            **({"dims": dims} if self.dynamic else {}),
            "inputs": inputs,
            "precision": (MIXED | CALIBRATED).get(row.precision, row.precision),
            "target": row.target if row.device == "cuda" else {"arch": row.target, "threads": row.threads},
            "autotune": self.autotune,
        }
        if row.precision in CALIBRATED:
            drawn = models.inputs(row.model, min(row.batch, 4), row.length)
            save_file(dict(zip(inputs, drawn, strict=True)), folder / "real.safetensors")
            recipe["calibration"] = "real.safetensors"
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        jobs = row.threads if row.device == "cuda" else None
        buildtool.build(folder / "recipe.yaml", output=folder / "dist", build_dir=folder / "build", jobs=jobs)

    def package(self, row, folder):
        return folder / "dist" / f"{row.model}-0.1.0"

    def open(self, row, folder):
        return buildtool.load(self.package(row, folder), threads=row.threads if row.device == "cpu" else None)

    def load(self, row, folder, model):
        compiled, inputs = self.open(row, folder), row.inputs()
        return lambda: compiled(*inputs)["output_0"]


class Captured(Buildtool):
    """The same package in the caller's CUDA graph. What this saves is the cost of a call from Python."""

    def load(self, row, folder, model):
        context, inputs, graph = self.open(row, folder).context(), row.inputs(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = context(*inputs)["output_0"]

        def replay(_alive=(context, inputs)):
            graph.replay()
            return output

        return replay


class AotInductor:
    """With frozen weights, and on a GPU replayed in a CUDA graph."""

    precisions = tuple(DTYPES)

    def __init__(self, **options):
        self.options = {"freezing": True, **options}

    def build(self, row, folder):
        from torch._inductor import aoti_compile_and_package

        make_inductor_take_turns()
        program = torch.export.export(row.cast(models.make(row.model)), row.inputs(cast=True))
        aoti_compile_and_package(program, package_path=str(folder / "model.pt2"), inductor_configs=dict(self.options))

    def load(self, row, folder, model):
        on_gpu, inputs = row.device == "cuda", list(row.inputs(cast=True))
        runner = torch._C._aoti.AOTIModelPackageLoader(str(folder / "model.pt2"), "model", on_gpu, 1, -1)
        if not on_gpu:
            return lambda: runner.run(inputs)[0]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                runner.run(inputs)
        with torch.cuda.graph(graph, stream=stream):
            output = runner.run(inputs)[0]

        def replay(_alive=(runner, inputs)):
            graph.replay()
            return output

        return replay


class OnnxRuntime:
    """Its int8 is dynamic quantisation of the matmuls, with a scale for each channel."""

    precisions = ("fp32", "int8")

    def build(self, row, folder):
        path = folder / "model.onnx"
        torch.onnx.export(models.make(row.model), row.inputs(), path, verbose=False)
        if row.precision == "int8":
            import onnx
            from onnxruntime.quantization import quantize_dynamic

            exported = onnx.load(path)
            del exported.graph.value_info[:]  # the quantiser infers the shapes again, and objects to these
            quantize_dynamic(exported, path, ["MatMul"], per_channel=True)

    def load(self, row, folder, model):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = row.threads
        session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), row.inputs(), strict=True)}
        return lambda: session.run(None, feed)[0]


class OpenVino(OnnxRuntime):
    precisions, file = ("fp32", "bf16"), "model.onnx"

    def load(self, row, folder, model):
        sys.modules["openvino_telemetry"] = None  # which makes OpenVINO use its silent stub
        import openvino

        core = openvino.Core()
        # Without bf16 instructions it may emulate them, which is far slower than its own fp32.
        in_bf16 = row.precision == "bf16" and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
            "INFERENCE_NUM_THREADS": row.threads,
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,  # or it would leave the other contenders one core
        }
        request = core.compile_model(Path(folder, self.file), "CPU", settings).create_infer_request()
        inputs = [x.numpy() for x in row.inputs()]
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


class Nncf(OpenVino):
    precisions, file = ("int8-calibrated",), "model.xml"

    def build(self, row, folder):
        sys.modules["openvino_telemetry"] = None
        import nncf
        import openvino

        inputs = row.inputs()
        model = openvino.convert_model(models.make(row.model), example_input=inputs, input=[x.shape for x in inputs])
        quantised = nncf.quantize(model, nncf.Dataset([[x.numpy() for x in inputs]]))
        openvino.save_model(quantised, folder / self.file, compress_to_fp16=False)


CONTENDERS = {
    "buildtool": Buildtool(),
    "captured": Captured(),
    "dynamic": Buildtool(dynamic=True),
    "untuned": Buildtool(autotune="off"),
    "eager": Eager(),
    "aotinductor": AotInductor(),
    "aotinductor-max": AotInductor(max_autotune=True),
    "onnxruntime": OnnxRuntime(),
    "openvino": OpenVino(),
    "nncf": Nncf(),
}
