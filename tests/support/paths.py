"""Where the checkout keeps what tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "nnetbuild/demo"
FIXTURES = ROOT / "tests/fixtures"
