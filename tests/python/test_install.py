"""Each way of installing, used from outside the checkout."""

import os
import re
import shutil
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
    monkeypatch.setenv("SPLITCORE_CUDA", "OFF")  # The CUDA kernels take minutes to build.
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


def test_the_manuals_cmake_commands(tmp_path, monkeypatch):
    """They build the CUDA kernels too if nvcc is on the path, unless SPLITCORE_CUDA is OFF."""
    expects_cuda = shutil.which("nvcc") and os.environ.get("SPLITCORE_CUDA") != "OFF"
    if expects_cuda:
        monkeypatch.delenv("SPLITCORE_CUDA", raising=False)
    monkeypatch.setenv("DESTDIR", str(tmp_path))
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    commands = re.search(r"^cmake -S \. .*", (ROOT / "docs/api.md").read_text(), re.MULTILINE)[0]
    output = run("sh", "-c", commands.replace("build/install", f"{tmp_path}/library"), cwd=ROOT)
    assert ("Building CUDA object" in output) == bool(expects_cuda)

    prefix = f"-DCMAKE_PREFIX_PATH={tmp_path}/usr/local"
    run("cmake", "-S", ROOT / "examples/cpp", "-B", "example", prefix, cwd=tmp_path)
    run("cmake", "--build", "example", cwd=tmp_path)
    assert run("example/causal", cwd=tmp_path).split() == ["1", "1.5", "2", "2.5"]
