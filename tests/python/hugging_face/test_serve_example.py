"""examples/serve.py. It runs in this process, to save the time of imports."""

import runpy

import pytest
import torch
from transformers import AttentionInterface

from repository import ROOT
from tiny_models import make_model


@pytest.fixture
def example(monkeypatch):
    # The example registers an attention function, which the other tests must not see.
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface()))
    return runpy.run_path(str(ROOT / "examples/serve.py"))


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_its_tokens_are_those_of_generate(model_type, example):
    model = make_model(model_type, "eager")
    model.generation_config.eos_token_id = list(range(2, 12))  # Some replies end early.
    prompts = [torch.randint(2, 99, (1, length)) for length in (5, 50, 1, 21, 40, 16)]
    expected = [
        model.generate(prompt, do_sample=False, max_new_tokens=9)[0, prompt.shape[1] :].tolist()
        for prompt in prompts
    ]
    assert min(map(len, expected)) < max(map(len, expected)) == 9

    # The pool is too small for all of them, so later requests reuse the pages of earlier ones.
    requests = [example["Request"](prompt[0].tolist(), 9) for prompt in prompts]
    assert len(list(example["serve"](model, requests, pages=7, chunk=20))) == len(requests)
    assert [request.reply for request in requests] == expected


@pytest.mark.parametrize(
    ("model_type", "message"), [("mistral", "is a mistral"), ("llama", "needs 3 pages")]
)
def test_it_refuses_what_it_cannot_serve(model_type, message, example):
    model = make_model(model_type, "eager")
    with pytest.raises(ValueError, match=message):
        next(example["serve"](model, [example["Request"]([2], 40)], 2, 20))


def test_the_command_answers_with_the_pretrained_model(example, capsys, monkeypatch):
    del example["QUESTIONS"][1:]
    monkeypatch.setattr("sys.argv", ["serve.py", "--new-tokens=8"])
    example["main"]()
    assert "Paris" in capsys.readouterr().out
