"""examples/finetune.py, on a tiny model. It runs in this process, to save the time of imports."""

import re
import runpy

import tokenizers
import torch
import transformers

import tiny_models
from repository import ROOT
from tiny_models import make_model

calls = tiny_models.calls


def test_lora_over_packed_documents_follows_eager(tmp_path, calls, capsys, monkeypatch):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(".abcd")}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".")
    tokenizer.save_pretrained(tmp_path)
    make_model("llama").save_pretrained(tmp_path)
    text = tmp_path / "text.txt"
    text.write_text("a b c d a b\n\nd c b\n\nb a d c")
    arguments = [str(tmp_path), "--text", str(text), "--steps=3", "--tokens=16"]
    monkeypatch.setattr("sys.argv", ["finetune.py", *arguments])

    with torch.enable_grad():
        runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")

    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"^ +\d +\S+ +(\S+)$", output, re.MULTILINE)]
    assert losses[0] > losses[1] > losses[2]
    assert "Same losses" in output
    assert output.count("s a step") == 2
    assert [call["q_lens"] for call in calls] == [[7, 4, 5]] * 6
