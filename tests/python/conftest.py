import os

# Idle BLAS and OpenMP threads spin by default, and take the cores from the other pytest workers.
# The libraries read these variables when they are loaded, so they come before the imports.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

import splitcore as sc
from gpus import ModelGpu, TorchGpu
from splitcore import _native

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_report_header():
    return f"splitcore instruction sets: {', '.join(sc.info()['isas'])}"


@pytest.fixture(params=sc.info()["isas"])
def isa(request):
    """Runs the test on every instruction set that this CPU has."""
    before = sc.info()["isa"]
    _native.use_isa(request.param)
    yield request.param
    _native.use_isa(before)


@pytest.fixture(params=["model", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """Runs the test on the CPU model of a GPU in tests/cuda, and on a real GPU if there is one."""
    gpu = ModelGpu(monkeypatch) if request.param == "model" else TorchGpu()
    yield gpu
    gpu.close()


@pytest.fixture
def fresh_sdpa_counts():
    """Seeds PyTorch and clears the drop-in's counts. The test must leave no patch active."""
    import torch  # Most tests need only NumPy.

    from splitcore.torch import stats

    torch.manual_seed(0)
    stats(reset=True)
    yield
    assert (
        torch.nn.functional.scaled_dot_product_attention
        is torch._C._nn.scaled_dot_product_attention
    )


@pytest.fixture(autouse=True)
def _restore_threads():
    before = sc.get_num_threads()
    yield
    sc.set_num_threads(before)
