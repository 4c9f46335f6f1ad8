"""Hugging Face transformers models on splitcore."""

from splitcore._extras import require

__all__ = ["register"]


def register() -> None:
    """After this, models accept `attn_implementation="splitcore"`."""
    require("transformers", "torch", "transformers")
    from transformers import AttentionInterface, AttentionMaskInterface

    from splitcore._transformers.attention import attention_forward
    from splitcore._transformers.masks import make_mask

    AttentionInterface.register("splitcore", attention_forward)
    AttentionMaskInterface.register("splitcore", make_mask)
