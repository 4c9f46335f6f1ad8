"""The adapter behind `splitcore.transformers`.

A model calls `masks.make_mask` to build a mask, and `attention.attention_forward` in each attention
layer, for inference and for training. `cache.Cache` is optional, and `paged` serves
`generate_batch`.

In this package, "stock" means transformers' own, and a module's "eager function" is the plain
PyTorch attention function that it calls under `attn_implementation="eager"`.
"""

from splitcore._torch.stats import CallCounts

NAME = "splitcore"  # What users give as `attn_implementation`.

calls = CallCounts()  # What `splitcore.transformers.stats` reports.
