"""Three large models at their published sizes, made from configurations so that nothing is downloaded."""

import transformers as hf


def albert(**changes):
    sizes = {"hidden_size": 4096, "num_attention_heads": 64, "intermediate_size": 16384, "num_hidden_layers": 12}
    return hf.AlbertForMaskedLM(hf.AlbertConfig(**sizes | changes))


def deberta(**changes):
    sizes = {"hidden_size": 1536, "num_attention_heads": 24, "intermediate_size": 6144, "num_hidden_layers": 24}
    positions = {
        "relative_attention": True,
        "position_buckets": 256,
        "position_biased_input": False,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "conv_kernel_size": 3,
    }
    return hf.DebertaV2ForMaskedLM(hf.DebertaV2Config(**sizes | positions | changes))


def vit(**changes):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096, "num_hidden_layers": 24}
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, **sizes | changes))
