"""Detokenizing, stop strings and the template's sandbox."""

import random

import pytest
import tokenizers
from tokenizers import decoders

from buildtool import Error
from buildtool.text.chat import ChatTemplate
from buildtool.text.streaming import Detokenizer, StopStrings
from buildtool.text.tokenizer import Tokenizer
from serving import models


def streamed(tokenizer, tokens, before=()):
    text = Detokenizer(tokenizer, before)
    return [*map(text.add, tokens), text.rest()]


def test_pieces_add_up_whatever_the_bytes(tmp_path):
    (theirs := models.tokenizer()).save_pretrained(tmp_path)
    ours, draws = Tokenizer(tmp_path), random.Random(0)
    for tokens in (draws.choices(range(models.VOCABULARY), k=30) for _ in range(200)):
        assert "".join(streamed(ours, tokens)) == theirs.decode(tokens, skip_special_tokens=True)
    assert [piece for piece in streamed(ours, ours.encode(["😀é"])[0].ids) if piece] == ["😀", "é"]


def test_a_continuation_keeps_its_first_space(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2, "<s>": 3}))
    inner.decoder = decoders.Metaspace()
    inner.add_special_tokens(["<s>"])
    inner.enable_truncation(1)
    inner.save(str(tmp_path / "tokenizer.json"))
    assert "".join(streamed(Tokenizer(tmp_path), [0, 3, 1, 2])) == "a bc"
    assert "".join(streamed(Tokenizer(tmp_path), [1, 2], before=[0, 3])) == " bc"
    assert Tokenizer(tmp_path).encode(["<s><s>"])[0].ids == [3, 3]


def test_stop_strings_however_the_text_is_cut():
    draws = random.Random(0)
    for _ in range(500):
        pieces, (stop,) = (
            ["".join(draws.choices("ab", k=draws.randint(*k))) for _ in range(n)] for n, k in ((6, (0, 3)), (1, (1, 5)))
        )
        stops, given = StopStrings([stop, "abc"]), ""
        for at, piece in enumerate(pieces):
            given += "" if stops.has_stopped else stops.add(piece, at == 5)
        assert (given, stops.has_stopped) == ("".join(pieces).partition(stop)[0], stop in "".join(pieces))


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'x' %}", "{% if"]
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(Error, match="the chat template failed"):
        ChatTemplate(source, {}).prompt([], {})


def test_a_template_writes_json_as_transformers_does():
    messages, source = (
        [{"role": "user", "content": "<é & ü>"}],
        "{% for m in messages %}\n  {{ m | tojson }}{% break %}{% endfor %}",
    )
    wanted = models.tokenizer(chat_template=source).apply_chat_template(messages, tokenize=False)
    assert ChatTemplate(source, {}).prompt(messages, {}) == wanted
