"""The names under which our attention is registered with transformers, and each one's options."""

from typing import Any

# The options that `register` was given for one name, as keywords of `attention`. Those that have
# their defaults are left out.
Variant = dict[str, Any]

DEFAULT: Variant = {}

variants: dict[str, Variant] = {}
