"""The Open Inference Protocol, and what every route shares: limits, the key, reloading and stopping."""

import asyncio
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from support.project import Project
from tritonclient.utils import InferenceServerException

import buildtool
from buildtool.package import manifest
from buildtool.serving import metrics
from buildtool.serving.batching import Batcher
from serving.servers import answer_on, eventually, serving

MODEL = """\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 3)

    def forward(self, ids, flag, x):
        return self.table(ids) / x.float()[:, None], ~flag

    def centred(self, x):
        return x - x.mean(0)

    def slow(self, turns):
        start = torch.zeros((), dtype=torch.int64), self.table.weight.sum(0)
        return torch.while_loop(lambda i, x: i < turns[0], lambda i, x: (i + 1, x.sin()), start)[0]
"""
ENTRIES = {
    "forward": {
        "inputs": {
            "ids": {"dtype": "int32", "shape": ["batch"], "range": [0, 9]},
            "flag": {"dtype": "bool", "shape": ["batch", 2]},
            "x": {"dtype": "bfloat16", "shape": ["batch"], "range": [1, 2]},
        },
        "outputs": ["y", "other"],
    },
    "centred": {"inputs": {"x": {"dtype": "float32", "shape": ["batch", 2]}}},
    "slow": {"inputs": {"turns": {"dtype": "int64", "shape": [1], "range": [1, 3]}}},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("server"))
    project.write("model.py", MODEL)
    project.set(inputs=None, outputs=None, entries=ENTRIES)
    project.path = project.package()
    return project


@pytest.fixture(scope="module")
def server(built):
    with serving(built.path, "--max-body", "4K") as running:
        yield running


def tensor(name, datatype, data, **fields):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data} | fields


IDS, FLAG, X = tensor("ids", "INT32", [3]), tensor("flag", "BOOL", [[True, False]]), tensor("x", "BF16", [0.0])


def slow(turns):
    return "/v2/models/tiny.slow/infer", {"inputs": [tensor("turns", "INT64", [turns])]}


def test_nvidias_client(server, built):
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("tiny", "1.0.0")
        assert not client.is_model_ready("tiny", "2") and not client.is_model_ready("tiny.other")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        described = client.get_model_metadata("tiny")
        assert described["inputs"][1] == {"name": "flag", "datatype": "BOOL", "shape": [-1, 2]}
        assert described["outputs"][0] == {"name": "y", "datatype": "FP32", "shape": [-1, 3]}
        x = np.arange(6, dtype=np.float32).reshape(3, 2)
        for binary, compression in ((True, None), (False, "gzip"), (True, "deflate")):
            given = [triton.InferInput("x", [3, 2], "FP32").set_data_from_numpy(x, binary)]
            wanted = [triton.InferRequestedOutput("output_0", binary)]
            answer = client.infer("tiny.centred", given, "", wanted, "mine", request_compression_algorithm=compression)
            np.testing.assert_array_equal(answer.as_numpy("output_0"), x - x.mean(0))
            assert (answer.get_response()["id"], "data" in answer.get_output("output_0")) == ("mine", not binary)
        with pytest.raises(InferenceServerException, match="sequence_id: this parameter is not supported"):
            client.infer("tiny.centred", given, sequence_id=3)


def test_json_and_bytes_in_one_request(server, built):
    weights = built.eager().table.weight
    x = {"name": "x", "datatype": "BF16", "shape": [1], "parameters": {"binary_data_size": 2}}
    header = json.dumps({"inputs": [x, FLAG, IDS]}).encode()
    bits = torch.tensor([1.5], dtype=torch.bfloat16).view(torch.uint16).numpy().tobytes()
    y, other = server.ask(
        "/v2/models/tiny/infer", header + bits, {"Inference-Header-Content-Length": len(header)}
    ).json["outputs"]
    np.testing.assert_allclose(y["data"], weights[3] / 1.5, rtol=1e-6)
    assert other == {"name": "other", "datatype": "BOOL", "shape": [1, 2], "data": [False, True]}
    for value in (0.0, 1.01):
        answer = server.ask("/v2/models/tiny/infer", {"inputs": [IDS, FLAG, X | {"data": [value]}]})
        np.testing.assert_allclose(
            answer.json["outputs"][0]["data"], weights[3] / torch.tensor(value).bfloat16().float(), rtol=1e-6
        )


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([IDS, FLAG], "'x' is missing"),
        ([IDS, IDS, FLAG, X], "given twice"),
        ([IDS | {"name": "idz"}], "did you mean 'ids'"),
        ([IDS | {"datatype": "INT64"}], "is INT32, not INT64"),
        ([IDS | {"data": [1.5]}], "not int32"),
        ([IDS | {"data": ["1"]}], "not int32"),
        ([IDS | {"data": [2**40]}], "int32 cannot hold"),
        ([IDS | {"data": [1, 2]}], "does not fill"),
        ([IDS | {"data": [[1], 2]}], "different lengths"),
        ([IDS | {"shape": [-1]}], "cannot have the shape"),
        ([IDS | {"data": None, "parameters": {"binary_data_size": 4}}], "has 0 bytes"),
        ([IDS | {"data": [10]}, FLAG, X], "out of"),
        ([IDS | {"shape": []}, FLAG, X], "ids"),
        ([tensor("ids", "INT32", [1, 2]), FLAG, X], "batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors_are_named(server, inputs, cause):
    answer = server.ask("/v2/models/tiny/infer", {"inputs": inputs})
    assert answer.status == 400 and cause in answer.json["error"], answer.json


def test_a_large_body_is_refused_with_or_without_its_length(server):
    for body in (b" " * 5000, iter([b" " * 1000] * 5)):
        answer = server.ask("/v2/models/tiny/infer", body)
        assert answer.status == 413 and "4.0 KiB" in answer.json["error"]


def test_only_independent_rows_share_a_call_and_a_bad_one_fails_alone(built):
    model, described = buildtool.load(built.path), {each["name"]: each for each in manifest.read(built.path)["entries"]}

    async def results(entry, requests):
        batcher = Batcher(model, model.entries[entry], described[entry], threads=2)
        futures = batcher.submit(requests, [described[entry]["outputs"][0]["name"]])
        return await asyncio.gather(*futures, return_exceptions=True)

    def calls():
        return metrics.REGISTRY.get_sample_value("buildtool_batch_rows_count", {"model": "tiny"}) or 0

    ones = {"flag": np.ones((1, 2), bool), "x": np.array([0x3F80], np.uint16)}
    for ids, count in ((range(10), 2), ([1, 10, 2], 2)):
        before, found = calls(), asyncio.run(results("forward", [ones | {"ids": np.array([i], np.int32)} for i in ids]))
        assert calls() - before == count
        for at, result in zip(ids, found, strict=True):
            assert (
                isinstance(result, buildtool.Error)
                if at == 10
                else (result["y"] == built.eager().table.weight[at].numpy()).all()
            )
    centred = asyncio.run(results("centred", [{"x": np.full((1, 2), value, np.float32)} for value in (1, 5)]))
    assert not any(result["output_0"].any() for result in centred)


def test_the_key_the_queue_and_the_drain(built):
    key = {"Authorization": "Bearer sésame".encode()}
    with serving(built.path, "--api-key", "sésame", "--max-queue", 2) as server:
        for headers in ({}, {"Authorization": "Bearer other"}, {"Authorization": "Basic sésame".encode()}):
            assert [server.ask(path, headers=headers).status for path in ("/v2", "/v1/models", "/metrics")] == [401] * 3
        assert server.ask("/v2/health/ready").status == 200
        running = [server.send(*slow(turns), key) for turns in (10_000_000, 5)]
        eventually(lambda: server.metric("requests_in_hand", key) == 2)
        refused = server.ask(*slow(1), key)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        server.process.send_signal(signal.SIGTERM)
        assert [answer_on(each).json["outputs"][0]["data"] for each in running] == [[10_000_000], [5]]
        assert server.process.wait(60) == 0


def test_a_rebuild_fails_no_request_and_a_damaged_one_is_passed_over(project):
    first, x, stop = project.eager(), np.ones((1, 4), np.float32), threading.Event()
    body = {"inputs": [tensor("x", "FP32", x.tolist())]}
    with serving((path := project.package()).parents[1]) as server, ThreadPoolExecutor(2) as pool:

        def ask():
            return tuple(server.ask("/v2/models/tiny/infer", body).json["outputs"][0]["data"])

        def keep_asking():
            seen = set()
            while not stop.wait(0.005):
                seen.add(ask())
            return seen

        old, clients = ask(), [pool.submit(keep_asking) for _ in range(2)]
        try:
            project.edit("model.py", "torch.relu", "torch.tanh")
            project.build()
            eventually(lambda: ask() != old)
            new, weights = ask(), path / "tiny.weights.safetensors"
            (path / "partial").write_bytes(weights.read_bytes()[:-4] + b"\1\1\1\1")
            os.replace(path / "partial", weights)
            eventually(lambda: server.metric("reloads_total", result="refused"))
        finally:
            stop.set()
        assert {ask()}.union(*(client.result() for client in clients)) == {old, new}
    np.testing.assert_allclose([old, new], [each(torch.tensor(x))[0] for each in (first, project.eager())], rtol=1e-5)


def test_what_cannot_be_served_is_named(project, built):
    project.forward(
        "x", "self.total += x.sum()\nreturn x + self.total", "self.register_buffer('total', torch.ones(()))"
    )
    assert "keeps state" in project.cli("serve", project.package(), "--port", 0).err
    assert "two of the packages" in project.cli("serve", built.path, built.path, "--port", 0).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in project.cli("serve", built.path, "--port", taken.getsockname()[1]).err


def test_the_loaders_spare_contexts_go_after_a_burst(built):
    model, gate = buildtool.load(built.path, threads=2), threading.Barrier(8)
    model.entries["slow"](np.array([1]))
    before = set(os.listdir("/proc/self/task"))

    def call(_):
        gate.wait()
        return model.entries["slow"](np.array([500_000]))["output_0"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(8))) == [500_000] * 8
    assert len(model._contexts._all) > 2
    eventually(lambda: len(model._contexts._all) == 1 and len(os.listdir("/proc/self/task")) <= len(before))
