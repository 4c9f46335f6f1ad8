"""Where the checkout and its test data are."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests/data"
