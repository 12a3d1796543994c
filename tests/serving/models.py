"""Small models of text, saved as the hub has them."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers, processors, trainers

from buildtool.compiler.frontend.loading.weights import perturb

TEXTS = [
    "A wonderful film.",
    "The café serves crème brûlée, and naïve people love it.",
    "no",
    "東京 is far from here 🙂",
    "It was the best of times, it was the worst of times, it was the age of wisdom.",
]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}"
    "{% endif %}{{ bos_token }}{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
VOCABULARY = 300
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 64}
SMALL |= {"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}


def tokenizer(**settings):
    """Most characters beyond ASCII take several of its tokens."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "<s>", "</s>"], pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A </s>:1 $B:1", [("<s>", 1), ("</s>", 2)])
    names = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names, **settings)


def saved(folder, kind, config, **settings):
    torch.manual_seed(0)
    perturb(model := kind(config).eval().requires_grad_(False))
    model.save_pretrained(folder)
    tokenizer(**settings).save_pretrained(folder)
    return model


def bert(folder, kind=transformers.BertModel, **config):
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    return saved(
        folder, kind, transformers.BertConfig(**SMALL, max_position_embeddings=96, **config), model_input_names=inputs
    )


def sentence_model(folder):
    """In the library's first layout, which most of the hub still has."""
    bert(folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "1_Pooling").mkdir()
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 32, "pooling_mode_mean_tokens": true}')
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 80, "do_lower_case": false}')
    (folder / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlanguage: en\r\nlicense: apache-2.0\r\n---\r\n# A model\r\n"
    )


def chat_model(folder, **config):
    config = transformers.LlamaConfig(**SMALL, max_position_embeddings=256, bos_token_id=1, eos_token_id=2, **config)
    return saved(folder, transformers.LlamaForCausalLM, config, chat_template=TEMPLATE)
