"""The benchmark's architectures at full size, with seeded random weights, so that no hub is needed."""

import torch

from buildtool.compiler.frontend.loading.weights import perturb

TEXT = ("minilm", "distilbert", "bert", "gpt2", "llama", "llama-layer", "t5", "deberta", "qwen3-moe")
FROM_TIMM = {
    "resnet50": "resnet50",
    "vit-timm": "vit_base_patch16_224",
    "mobilenet": "mobilenetv3_large_100",
    "efficientnet": "efficientnet_b0",
    "convnext": "convnext_tiny",
    "swin": "swin_tiny_patch4_window7_224",
    "densenet": "densenet121",
    "resnext": "resnext50_32x4d",
}
IMAGES = ("vit", *FROM_TIMM)
VOCABULARY = 30000


class Text(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, attention_mask):
        return self.network(input_ids=input_ids, attention_mask=attention_mask)[0]


class Images(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        result = self.network(images)
        return result if isinstance(result, torch.Tensor) else result[0]


def make(name):
    torch.manual_seed(0)
    model = (Text if name in TEXT else Images)(_network(name)).eval().requires_grad_(False)
    perturb(model)
    return model


def _network(name):
    if name in FROM_TIMM:
        import timm

        return timm.create_model(FROM_TIMM[name])
    import transformers as hf

    if name == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
    if name == "llama":
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
        return hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=30, use_cache=False, **sizes))
    if name == "llama-layer":  # one of Llama-3-8B's
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
        return hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=1, vocab_size=VOCABULARY, use_cache=False, **sizes))
    if name == "qwen3-moe":
        sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 2}
        experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
        return hf.Qwen3MoeModel(hf.Qwen3MoeConfig(vocab_size=VOCABULARY, use_cache=False, **sizes, **experts))
    if name == "t5":
        return hf.T5EncoderModel(hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12))
    if name == "deberta":
        sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
        relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
        return hf.DebertaV2Model(hf.DebertaV2Config(vocab_size=VOCABULARY, **sizes, **relative))
    if name == "distilbert":
        return hf.DistilBertForSequenceClassification(hf.DistilBertConfig())
    small = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6} if name == "minilm" else {}
    return hf.BertModel(hf.BertConfig(use_cache=False, **small), add_pooling_layer=False)


def inputs(name, batch, length):
    generator = torch.Generator().manual_seed(1)
    if name in IMAGES:
        return (torch.randn(batch, 3, 224, 224, generator=generator),)
    ids = torch.randint(0, VOCABULARY, (batch, length), generator=generator)
    return ids, torch.ones_like(ids)
