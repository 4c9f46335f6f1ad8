"""A drop-in for PyTorch's `scaled_dot_product_attention`, and `patch()`, which installs it.

Importing this module also defines the operators in `torch.ops.splitcore`.
"""

from splitcore._extras import require

require("torch", "torch")

from splitcore._torch.patching import patch, unpatch  # noqa: E402
from splitcore._torch.sdpa import scaled_dot_product_attention  # noqa: E402
from splitcore._torch.stats import Stats, stats  # noqa: E402

__all__ = ["Stats", "patch", "scaled_dot_product_attention", "stats", "unpatch"]
