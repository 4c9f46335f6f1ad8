"""The entry point that vLLM calls wherever splitcore is installed. tests/vllm has the rest."""

import os
import subprocess
import sys

import pytest

from repository import ROOT
from splitcore.vllm import register

CALL = """
import sys, splitcore
before = set(sys.modules)
from splitcore.vllm import register
register()
print(*set(sys.modules) - before, *{"torch", "vllm"} & before)
"""


def test_the_package_declares_it():
    entry = '[project.entry-points."vllm.general_plugins"]\nsplitcore = "splitcore.vllm:register"'
    assert entry in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("variables", [{}, {"SPLITCORE_VLLM": "0"}])
def test_without_the_variable_it_imports_nothing(variables):
    others = {name: value for name, value in os.environ.items() if name != "SPLITCORE_VLLM"}
    output = subprocess.check_output([sys.executable, "-c", CALL], env=others | variables)
    assert output.split() == [b"splitcore.vllm"]


def test_an_unclear_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SPLITCORE_VLLM", "true")
    with pytest.raises(ValueError, match="SPLITCORE_VLLM is 'true'; expected 1 or 0"):
        register()
