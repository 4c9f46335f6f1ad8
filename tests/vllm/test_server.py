"""`vllm serve` on loopback, with its engine and its worker in processes of their own."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from engines import SETTINGS, SMOL, smol_replies

# The V2 model runner needs Triton, and the wheel has none for the CPU. Triton's interpreter runs
# those kernels instead. vLLM allows Triton without a GPU only if CUDA_VISIBLE_DEVICES is empty.
V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 2,
}


def flags(settings):
    for name, value in settings.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


@contextlib.contextmanager
def server(log, variables, **settings):
    """Runs the server, with its output in the file `log`. Yields a function that calls it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {**SETTINGS, "host": "127.0.0.1", "port": port, **settings}
    with log.open("w") as file:
        process = subprocess.Popen(
            [Path(sys.executable).with_name("vllm"), "serve", SMOL, *flags(settings)],
            env={**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", **variables},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )

    def call(path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"}
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=600) as response:
            return response.read().decode()

    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        assert "Attention runs on splitcore" in log.read_text()
        yield call
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def assert_transformers_tokens(call):
    prompts, expected = smol_replies()
    greedy = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    choices = json.loads(call("v1/completions", {"prompt": prompts, **greedy}))["choices"]
    assert [choice["token_ids"] for choice in choices] == expected


def test_speculative_decoding(tmp_path):
    with server(tmp_path / "log", {}, speculative_config=NGRAM) as call:
        assert_transformers_tokens(call)
        metrics = call("metrics")
    drafted, accepted = (
        float(re.search(rf"^vllm:spec_decode_num_{name}_tokens_total\S* (.+)", metrics, re.M)[1])
        for name in ("draft", "accepted")
    )
    assert drafted > accepted > 0


def test_the_v2_model_runner(tmp_path):
    with server(tmp_path / "log", V2) as call:
        assert_transformers_tokens(call)
    assert "Using V2 Model Runner" in (tmp_path / "log").read_text()
