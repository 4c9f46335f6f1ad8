"""Each way of installing, used from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

from repository import ROOT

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


def test_python_package(tmp_path, monkeypatch):
    """Builds a wheel from the git URL and installs it, so that one build covers both routes.

    pip clones the last commit, and so does not see uncommitted changes.
    """
    # The CUDA kernels, the optimiser and forced inlining each take minutes.
    monkeypatch.setenv("SPLITCORE_CUDA", "OFF")
    settings = "CMAKE_CXX_FLAGS_RELEASE=-O0 -DSPLITCORE_COMPACT;SPLITCORE_UNITY_BUILD=ON"
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", settings)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("splitcore-*.whl")

    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment, cwd=tmp_path)
    run(environment / "bin/pip", "install", wheel, cwd=tmp_path)
    output = run(environment / "bin/python", "-c", USE, cwd=tmp_path)
    assert output.startswith(str(environment))
    assert "[1. 2.]" in output
    assert "built without CUDA" in output
    assert "pip install 'splitcore[transformers]'" in output
    assert "isa" in run(environment / "bin/splitcore", "info", cwd=tmp_path)


def test_the_manuals_cmake_commands(tmp_path, monkeypatch):
    """The commands also build the CUDA kernels if nvcc is found and SPLITCORE_CUDA is not OFF."""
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
