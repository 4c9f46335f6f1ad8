"""Each way of installing, used from outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import numpy as np, splitcore as sc, splitcore.transformers
x = np.zeros((1, 1, 2, 1), np.float32)
print(sc.__file__, sc.attention(x, x, x + np.float32([[1], [3]]), mask=sc.Mask.causal()).ravel())
try:
    sc.plan(q_lens=[1], kv_lens=[1], q_heads=1, kv_heads=1, head_dim=1, device="cuda")
except ValueError as error:
    print(error)
try:
    sc.transformers.register()
except ImportError as error:
    print(error)
"""


@pytest.fixture(autouse=True)
def _no_toolkit(monkeypatch):
    """As on a machine without CUDA, whose kernels take minutes to build."""
    monkeypatch.setenv("SPLITCORE_CUDA", "OFF")


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("splitcore-*.whl"))


@pytest.mark.parametrize(
    "source", [built_wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"]
)
def test_python_package(source, tmp_path, monkeypatch):
    if source is not built_wheel:  # One optimised build is enough, and takes minutes.
        monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "CMAKE_CXX_FLAGS_RELEASE=-O0")
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment, cwd=tmp_path)
    run(environment / "bin/pip", "install", source(tmp_path), cwd=tmp_path)
    output = run(environment / "bin/python", "-c", USE, cwd=tmp_path)
    assert output.startswith(str(environment))
    assert "[1. 2.]" in output
    assert "built without CUDA" in output
    assert "pip install 'splitcore[transformers]'" in output
    assert "isa" in run(environment / "bin/splitcore", "info", cwd=tmp_path)


def test_cpp_package(tmp_path):
    run("cmake", "-S", ROOT, "-B", "library", "-G", "Ninja", cwd=tmp_path)
    run("cmake", "--build", "library", cwd=tmp_path)
    run("cmake", "--install", "library", "--prefix", tmp_path / "prefix", cwd=tmp_path)
    prefix = f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}"
    run("cmake", "-S", ROOT / "examples/cpp", "-B", "example", prefix, cwd=tmp_path)
    run("cmake", "--build", "example", cwd=tmp_path)
    assert run("example/causal", cwd=tmp_path).split() == ["1", "1.5", "2", "2.5"]
