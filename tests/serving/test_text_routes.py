"""From `init` to an answer over HTTP, beside the libraries that the models were saved by."""

import contextlib
import gzip
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch
import transformers
import tritonclient.http as triton
from support.project import Project

import buildtool
from buildtool.package import manifest
from serving import models
from serving.models import TEXTS
from serving.servers import eventually, serving

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXTS[1]}]
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project, head = Project(folder := tmp_path_factory.mktemp("text")), transformers.BertForSequenceClassification
    models.sentence_model(folder / "embed")
    eager = {"chat": models.chat_model(folder / "chat"), "rank": models.bert(folder / "rank", head, num_labels=1)}
    eager["mood"] = models.bert(folder / "mood", head, id2label={0: "sad", 1: "calm", 2: "glad"})
    names = ("embed", *eager)
    assert [project.cli("init", name).status for name in names] == [0] * 4
    done = project.cli("build", *(f"{name}.yaml" for name in names), "--set", "autotune=off", "--set", "target=cpu")
    assert done.status == 0, done.err
    paths = {name: folder / "dist" / f"{name}-0.1.0" for name in names}
    read = {name: transformers.AutoTokenizer.from_pretrained(folder / name) for name in names}
    return SimpleNamespace(project=project, paths=paths, eager=eager, tokenizers=read)


@pytest.fixture(scope="module")
def server(built):
    with serving(*built.paths.values()) as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as made:
        yield made


@pytest.fixture(scope="module")
def library(built):
    import sentence_transformers

    return sentence_transformers.SentenceTransformer(str(built.project.folder / "embed"), device="cpu")


def greedy(built, prompt, count, special=True):
    """Eager's text, and the numbers of tokens that it read and made."""
    tokens = built.tokenizers["chat"](prompt, add_special_tokens=special, return_tensors="pt").input_ids
    new = built.eager["chat"].generate(tokens, max_new_tokens=count, do_sample=False)[0, tokens.shape[1] :]
    return built.tokenizers["chat"].decode(new, skip_special_tokens=True), tokens.shape[1], len(new)


def chat_answer(built, messages, count):
    prompt = built.tokenizers["chat"].apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return greedy(built, prompt, count, special=False)


def test_init_adds_the_sentence_embedding_and_the_package_is_whole(built):
    fields = manifest.read(folder := buildtool.loader.find_package(built.paths["embed"]))
    (entry,) = fields["entries"]
    assert [each["name"] for each in entry["outputs"]] == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert (entry["batch_dim"], entry["padding"]["dim"], fields["source"]["license"]) == ("batch", "seq", "apache-2.0")
    assert {"tokenizer.json", "config.json", "1_Pooling/config.json"} <= fields["assets"].keys()
    assert all(
        f"{digest}  assets/{name}\n" in (folder / "SHA256SUMS").read_text() for name, digest in fields["assets"].items()
    )


def test_embeddings_are_the_librarys_alone_and_together(client, library, built):
    assert sorted(model.id for model in client.models.list()) == sorted(built.paths)
    texts = [text * count for text in TEXTS[:4] for count in (1, 2)]
    wanted, tokens = library.encode(texts), built.tokenizers["embed"](texts).input_ids
    for given, form in ((texts, "float"), (tokens, openai.omit)):
        answer = client.embeddings.create(model="embed", input=given, encoding_format=form)
        np.testing.assert_allclose([each.embedding for each in answer.data], wanted, **CLOSE)
        assert answer.usage.total_tokens == sum(map(len, tokens))

    def one(given):
        with contextlib.suppress(openai.BadRequestError):
            return client.embeddings.create(model="embed", input=given).data[0].embedding

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(one, [*texts, [1, 5, 99_999]] * 8))
    assert answers[8::9] == [None] * 8
    np.testing.assert_allclose([each for each in answers if each], np.tile(wanted, (8, 1)), **CLOSE)


def test_a_long_text_is_cut_only_when_asked(client, library):
    with pytest.raises(openai.BadRequestError, match="takes at most 80"):
        client.embeddings.create(model="embed", input=(long := TEXTS[4] * 9))
    answer = client.embeddings.create(model="embed", input=long, extra_body={"truncate": True})
    np.testing.assert_allclose(answer.data[0].embedding, library.encode(long), **CLOSE)


def test_rerank_and_predict(server, built):
    def logits(name, *texts):
        return built.eager[name](**built.tokenizers[name](*texts, padding=True, return_tensors="pt")).logits

    wanted = logits("rank", [TEXTS[0]] * 5, TEXTS)[:, 0].sigmoid()
    ranks = server.ask("/rerank", {"query": TEXTS[0], "texts": TEXTS, "return_text": True}).json
    assert [(each["index"], each["text"]) for each in ranks] == [(i, TEXTS[i]) for i in (-wanted).argsort().tolist()]
    np.testing.assert_allclose([each["score"] for each in ranks], wanted.sort(descending=True).values, **CLOSE)

    def scores(answer):
        return [{each["label"]: each["score"] for each in answer}[label] for label in ("sad", "calm", "glad")]

    single, pair = logits("mood", [TEXTS[0]])[0], logits("mood", [TEXTS[0]], [TEXTS[1]])[0]
    np.testing.assert_allclose(scores(server.ask("/predict", {"inputs": TEXTS[0]}).json), single.softmax(0), **CLOSE)
    np.testing.assert_allclose(scores(server.ask("/predict", {"inputs": TEXTS[:2]}).json), pair.softmax(0), **CLOSE)
    both = server.ask("/predict", {"inputs": [TEXTS[:1], TEXTS[:2]], "raw_scores": True}).json
    np.testing.assert_allclose([*map(scores, both)], torch.stack([single, pair]), **CLOSE)


def test_padded_tensors_come_back_at_their_own_length(server, built):
    model = buildtool.load(built.paths["embed"])

    def differs(seed):
        random = np.random.default_rng(seed)
        ids = random.integers(0, 300, (1 + seed % 3, 4 + seed % 7))
        given = {"input_ids": ids, "attention_mask": random.integers(0, 2, ids.shape), "token_type_ids": ids % 2}
        given["attention_mask"][0] *= seed % 4 > 0
        inputs = [triton.InferInput(name, ids.shape, "INT64").set_data_from_numpy(x) for name, x in given.items()]
        with triton.InferenceServerClient(server.address) as client:
            answer = client.infer("embed", inputs)
        return [name for name, x in model(**given).items() if not np.allclose(answer.as_numpy(name), x, **CLOSE)]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(differs, range(60))) == [[]] * 60


def test_chat_and_completions_are_eagers_streamed_or_not(client, built):
    text, read, made = chat_answer(built, MESSAGES, 40)
    settings = {"model": "chat", "temperature": 0, "max_tokens": 40, "frequency_penalty": 0, "logprobs": False}
    answer = client.chat.completions.create(messages=MESSAGES, **settings)
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        text,
        read,
        made,
    )
    *chunks, last = client.chat.completions.create(
        messages=MESSAGES, stream=True, stream_options={"include_usage": True}, **settings
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert (chunks[0].choices[0].delta.role, last.usage, last.choices) == ("assistant", answer.usage, [])
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length" if made == 40 else "stop"]

    def complete(prompt):
        return client.completions.create(model="chat", prompt=prompt, temperature=0, max_tokens=30)

    wanted = [greedy(built, text, 30)[0] for text in TEXTS]
    assert [choice.text for choice in complete(TEXTS).choices] == wanted
    with ThreadPoolExecutor(20) as pool:
        assert [each.choices[0].text for each in pool.map(complete, TEXTS * 4)] == wanted * 4


def test_stop_strings_and_seeds(client, built):
    text = greedy(built, TEXTS[0], 40)[0]
    settings = {"model": "chat", "prompt": TEXTS[0], "max_tokens": 40}
    for stop in (text[10:15], text[20:22]):
        stops = [text[3:6] + "never", stop]
        (choice,) = client.completions.create(temperature=0, stop=stops, **settings).choices
        chunks = client.completions.create(temperature=0, stop=stops, stream=True, **settings)
        assert choice.text == "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
        assert choice.finish_reason == "stop"
    first, again = ([x.text for x in client.completions.create(seed=-7, n=3, **settings).choices] for _ in range(2))
    assert first == again and len(set(first)) == 3


def test_the_generate_command(built):
    def printed(*flags):
        return built.project.cli("generate", built.paths["chat"], TEXTS[3], "--max-new-tokens", 25, *flags).out

    assert printed() == chat_answer(built, [{"role": "user", "content": TEXTS[3]}], 25)[0] + "\n"
    assert printed("--raw") == greedy(built, TEXTS[3], 25)[0] + "\n"
    assert printed("--temperature", 1, "--seed", 3) == printed("--temperature", 1, "--seed", 3) != printed()
    assert "does not generate" in built.project.cli("generate", built.paths["mood"], "hello").err
    assert "not valid Unicode" in built.project.cli("generate", built.paths["chat"], "\udcff").err


def test_generation_as_tensors(server, built):
    body = {"inputs": [{"name": "input_ids", "datatype": "INT64", "shape": [1, 3], "data": [1, 40, 50]}]}
    answer = server.ask("/v2/models/chat.generate/infer", body | {"parameters": {"max_new_tokens": 6}})
    wanted = built.eager["chat"].generate(torch.tensor([[1, 40, 50]]), max_new_tokens=6, do_sample=False)
    assert answer.json["outputs"][0]["data"] == wanted[0, 3:].tolist()


CHAT, TEXT = {"model": "chat", "messages": MESSAGES}, {"model": "chat", "prompt": "a"}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/chat/completions", CHAT | {"frequency_penalty": 0.5}, 400, "frequency_penalty: this parameter is not"),
        ("/v1/chat/completions", CHAT | {"tools": [{"type": "function"}]}, 400, "tools: this parameter is not"),
        ("/v1/chat/completions", CHAT | {"messages": MESSAGES[::-1]}, 400, "system comes first"),
        ("/v1/chat/completions", CHAT | {"max_tokens": 250}, 400, "holds 256 tokens"),
        ("/v1/chat/completions", CHAT | {"temperature": "1"}, 400, "temperature: input should be a valid number"),
        ("/v1/chat/completions", CHAT | {"model": "chta"}, 404, "did you mean 'chat'"),
        ("/v1/chat/completions", CHAT | {"model": "mood"}, 400, "mood does not generate"),
        ("/v1/completions", TEXT | {"logprobs": 0}, 400, "logprobs: this parameter is not"),
        ("/v1/completions", TEXT | {"prompt": [1, 300], "stream": True}, 400, "300"),
        ("/v1/completions", TEXT | {"prompt": "\ud800"}, 400, "not JSON"),
        ("/v1/completions", TEXT | {"prompt": []}, 400, "from 1 to 128"),
        ("/v1/completions", b"[" * 5000, 400, "not JSON"),
        ("/v1/completions", [], 400, "the body: input should be"),
        ("/v1/embeddings", {"model": "embed", "input": "a", "dimensions": 8}, 400, "gives 32"),
        ("/v1/embeddings", {"model": "embed", "input": [[]]}, 400, "has no tokens"),
        ("/v1/embeddings", {"model": "mood", "input": "a"}, 400, "model.sentence_transformers"),
        ("/v1/audio/speech", {}, 404, "Not Found"),
        ("/rerank", {"query": "a", "texts": ["b"], "top_n": 1}, 422, "top_n: this parameter is not"),
        ("/rerank", {"query": "a", "texts": ["b"], "model": "mood"}, 424, "mood is not a reranker"),
        ("/predict", {"inputs": "a" * 500}, 413, "takes at most 96"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_have_their_protocols_form(server, path, body, status, cause):
    answer = server.ask(path, body)
    error = answer.json["error"]
    assert answer.status == status and cause in (error["message"] if path.startswith("/v1") else error), error
    assert error.keys() == {"message", "type", "param", "code"} if path.startswith("/v1") else answer.json["error_type"]


def test_a_compressed_body_has_the_same_limit(server):
    headers = {"Content-Encoding": "gzip"}
    assert server.ask("/predict", gzip.compress(b'{"inputs": "a"}'), headers).status == 200
    assert server.ask("/predict", gzip.compress(b" " * (3 << 20)), headers).status == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    made = server.metric("tokens_total", kind="completion")
    left = server.metric("requests_total", status="499")
    connection = server.send(
        "/v1/completions", TEXT | {"n": 128, "max_tokens": 250, "ignore_eos": True, "stream": stream}
    )
    eventually(lambda: server.metric("sequences"))
    connection.close()
    eventually(lambda: server.metric("requests_total", status="499") > left and not server.metric("sequences"))
    assert server.metric("tokens_total", kind="completion") - made < 128 * 250
    assert server.metric("requests_in_hand") == 0


def test_trimming_keeps_open_sequences(built):
    model = buildtool.load(built.paths["chat"])
    wanted = model.generate([[1, 5]], 5)
    with model.sequence() as first:
        logits = first.append([1, 5])
        model.trim()
        with model.sequence() as second:
            second.append([1])
            np.testing.assert_allclose(model.step([first, second], [7, 5])[1], logits, **CLOSE)
    model.trim()
    assert model.generate([[1, 5]], 5) == wanted


def test_a_tokenizer_that_is_gone_is_named(built, tmp_path):
    folder = shutil.copytree(buildtool.loader.find_package(built.paths["chat"]), tmp_path / "chat", symlinks=True)
    (folder / "assets/tokenizer.json").unlink()
    assert "package.files" in built.project.cli("generate", folder, "hello").err
    assert "assets/tokenizer.json is missing" in built.project.cli("verify", folder).err
