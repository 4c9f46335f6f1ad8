"""Drop-ins for PyTorch's attention functions, and `patch()`, which installs them.

Importing this module also defines the operators in `torch.ops.splitcore`.
"""

from typing import TYPE_CHECKING

from splitcore._extras import require

require("torch", "torch")

from splitcore._torch import write_kv_operator  # noqa: E402, F401  (defines the operator)
from splitcore._torch.patching import patch, unpatch  # noqa: E402
from splitcore._torch.sdpa import scaled_dot_product_attention  # noqa: E402
from splitcore._torch.stats import Stats, stats  # noqa: E402
from splitcore._torch.varlen import varlen_attn  # noqa: E402

__all__ = [
    "Stats",
    "flex_attention",
    "patch",
    "scaled_dot_product_attention",
    "stats",
    "unpatch",
    "varlen_attn",
]

if TYPE_CHECKING:
    from splitcore._torch.flex import flex_attention
else:

    def __getattr__(name: str) -> object:
        """Imports `flex_attention` on first use, since PyTorch's own can take seconds to import."""
        if name != "flex_attention":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from splitcore._torch.flex import flex_attention

        globals()[name] = flex_attention
        return flex_attention

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
