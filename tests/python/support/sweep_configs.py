"""Shrinks the default configuration of any model type, going by the names of its fields."""

import re

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 320
WINDOW = 4  # The sweep's inputs are longer than this.

_LAYERS = re.compile(
    r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|layers|num_(en|de)coder_layers)|depth"
)
# The first pattern that matches a field's whole name gives its new value, unless that is larger.
_SIZES = {
    r"(\w+_)?sliding_window(_size)?|attention_chunk_size|local_attention|attention_window(_size)?"
    r"|keep_window_size|local_attention_window_len|index_topk|indexer_budget": WINDOW,
    r"index_(topk_blocks|block_size|kpool|compression|num_local_tokens)": 2,
    r"\w*vocab_size\w*|ngram_vocab_size_base": VOCABULARY,
    r"num_experts_per_tok\w*|moe_topk|moe_k|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|(mamba_)?n_groups": 1,
    r"\w*num_\w*experts|n_routed_experts|\w*expert_num": 4,
    r"\w*(num_key_value_heads|num_kv_heads|num_key_heads)": 2,
    r"mamba_(n|num)_heads": 8,
    r"\w*(attention_heads|num_heads|n_heads?|num_value_heads)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w*(head_dim|d_head|dim_head)|d_kv|kv_channels|query_pre_attn_scalar|\w*lora_rank": 16,
    r"\w*(d_state|state_size|chunk_size)": 16,
    r"mamba_d_ssm": 128,
    r"\w*(intermediate_size|intermediate_dim|ffn_dim|mlp_dim|hidden_size|hidden_dim|embed_dim)\w*"
    r"|d_model|d_ff|d_inner|n_embd|n_inner|dim|emb_dim|embedding_(size|dim)|d_embed"
    r"|\w*(projection_dim|feedforward_dim|dim_feedforward|proj_dim|output_dim)|hc_lowrank"
    r"|coordinate_size|shape_size|codebook_(size|dim)|upsample_initial_channel": 64,
    r"num_queries|num_denoising|num_parallel_samples": 10,
    r"max_source_positions": 60,
}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
_ROUTED_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
# By model type, the fields that have no usable default, or whose names do not tell their meaning.
_CHANGES = {
    "bailing_hybrid": {"num_experts": 16, "num_local_experts": 16},
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": VOCABULARY - 1},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "chameleon_vqgan": {"base_channels": 32},
    "deepseek_ocr2_text": {**_ROUTED_EXPERTS, "mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": _ROUTED_EXPERTS,
    "diffusion_gemma_text": _EXPERTS,
    "dots1": _ROUTED_EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "emu3_vqgan": {"base_channels": 32},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "florence_vision": {"embed_dim": [32, 64, 128, 256]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hunyuan_vl_text": {"head_dim": 16},
    "janus_vqgan": {"base_channels": 32},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {**_INDEXER, "indexer_budget": WINDOW, "indexer_compress_ratio": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def tiny_configs(model_type):
    """Configurations to try in turn, each more cautious than the one before.

    Many fields depend on each other, so some of the configurations do not build.
    """
    for few_layers, narrow, small_images in [
        (True, True, True),
        (True, True, False),
        (False, True, True),
        (False, True, False),
        (True, False, True),
        (False, False, False),
    ]:

        def build(options=(few_layers, narrow, small_images)):
            config_class = CONFIG_MAPPING[model_type]
            return config_class(**_shrunk_fields(config_class(), *options))

        yield build


def _shrunk_fields(config, few_layers, narrow, small_images):
    default = config.to_dict()
    fields = {}
    for name, value in default.items():
        part = vars(config).get(name)
        if isinstance(part, PreTrainedConfig):
            fields[name] = _shrunk_fields(part, few_layers, narrow, small_images)
            fields[name]["model_type"] = part.model_type
        elif re.search(r"token_(id|index)$|_id$", name) and _is_past_vocabulary(value):
            fields[name] = VOCABULARY - 1 - sum(name.encode()) % 97
        elif type(value) is int and (size := _size_for(name, narrow)) and value > size:
            fields[name] = size
    _keep_proportions(default, fields)
    if few_layers:
        fields.update(_fewer_layers(default))
    if small_images and all(type(default.get(x)) is int for x in ("image_size", "patch_size")):
        fields["image_size"] = 4 * default["patch_size"]
    if "use_sliding_window" in default or default.get("sliding_window", 0) is None:
        fields["sliding_window"] = WINDOW
    if default.get("attn_logit_softcapping"):
        fields["attn_logit_softcapping"] = 2.0
    return {**fields, **_CHANGES.get(config.model_type, {})}


def _size_for(name, narrow):
    for pattern, size in _SIZES.items():
        if re.fullmatch(pattern, name):
            is_width = size in (8, 16, 64, 128) or "head" in name
            return size if narrow or not is_width or "intermediate" in name else None
    return None


def _is_past_vocabulary(tokens):
    tokens = tokens if isinstance(tokens, list) else [tokens]
    return any(type(token) is int and token >= VOCABULARY for token in tokens)


def _keep_proportions(default, fields):
    """Mends the fields that follow from the number and the width of the heads."""
    if "num_attention_heads" not in fields:
        return
    if default.get("num_key_value_heads") == default["num_attention_heads"]:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    elif default.get("num_key_value_heads"):
        fields.setdefault("num_key_value_heads", default["num_key_value_heads"])
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
        fields.pop("qk_head_dim", None)
        return
    rope = default.get("rope_parameters") or {}
    parts = len(rope.get("mrope_section", [0] * 3))
    pairs = int(8 * rope.get("partial_rotary_factor", 1))
    if "mrope_section" in rope or re.search("vl|omni|ocr|4v", default["model_type"]):
        section = [pairs // parts] * (parts - 1)
        if "rope_theta" in rope:
            fields["rope_parameters"] = {**rope, "mrope_section": [*section, pairs - sum(section)]}


def _fewer_layers(default):
    """Keeps the first layer of each kind, and the last layer."""
    fields = {}
    for name, count in default.items():
        if type(count) is not int or count <= 2 or not _LAYERS.fullmatch(name):
            continue
        lists = {k: v for k, v in default.items() if isinstance(v, list) and len(v) == count}
        if name != "num_hidden_layers":
            lists = {}
        kinds = [str([values[layer] for values in lists.values()]) for layer in range(count)]
        kept = sorted({*list(dict.fromkeys(map(kinds.index, kinds)))[:4], count - 1})
        fields[name] = len(kept)
        fields.update({k: [values[layer] for layer in kept] for k, values in lists.items()})
    return fields
