"""Settings that vLLM reads when it is imported. Its other processes inherit them."""

import os
from pathlib import Path

os.environ.update(
    SPLITCORE_VLLM="1",
    VLLM_TARGET_DEVICE="cpu",
    # Without these three, vLLM opens a socket to an outside address and sends usage statistics.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CACHE_ROOT=str(Path(__file__).parents[2] / "build/vllm-cache"),
    PYTHONPATH=str(Path(__file__).parent),  # Its workers import native_helpers.
    OMP_WAIT_POLICY="passive",
)
