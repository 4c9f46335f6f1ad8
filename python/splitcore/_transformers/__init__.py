from splitcore._torch.stats import CallCounts

NAME = "splitcore"  # What users give as `attn_implementation`.

calls = CallCounts()  # What `splitcore.transformers.stats` reports.
