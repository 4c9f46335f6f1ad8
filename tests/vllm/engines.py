"""Starts vLLM's engine in this process, and compares its replies with transformers'."""

import contextlib
import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Small pages and steps, so that short prompts cross pages and are prefilled in chunks.
SETTINGS = {
    "dtype": "float32",
    "block_size": 16,
    "max_model_len": 256,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 27,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "worker_extension_cls": "native_helpers.WorkerExtension",
}
STORY = "".join(f"On day {day} the courier took {day * 7 % 23} parcels. " for day in range(1, 12))
QUESTIONS = ["The capital of France is", STORY, "def fibonacci(n):", "Hi", STORY[:200], "1, 2, 3,"]


@contextlib.contextmanager
def engine(model, **settings):
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(model), **{**SETTINGS, **settings})
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


@functools.cache
def smol_replies():
    """Returns the tokens of `QUESTIONS`, and of transformers' greedy replies to them."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompts = AutoTokenizer.from_pretrained(SMOL)(QUESTIONS).input_ids
    greedy = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None}
    return prompts, [
        model.generate(torch.tensor([p]), **greedy)[0, len(p) :].tolist() for p in prompts
    ]


def tiny_model(folder, model_type, auto_class=AutoModelForCausalLM, **settings):
    """Saves and returns a random model. Its weights are large, so that its attention is sharp."""
    sizes = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "initializer_range": 0.15,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**sizes, **settings})
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.data.normal_(2, 1)
    model.save_pretrained(folder)
    return model


def random_prompts(lengths=(5, 150, 33, 1, 70, 16)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, 128, (n,), generator=generator).tolist() for n in lengths]


def generate(llm, prompts, count=12, **settings):
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **settings)
    return llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)


@torch.no_grad()
def log_probabilities(model, result):
    """Returns transformers' log-probabilities of every token, at each position of the reply."""
    tokens = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]])
    return model(tokens).logits[0, len(result.prompt_token_ids) - 1 :].float().log_softmax(-1)


def largest_error(llm, model):
    """Returns the largest error in the log-probabilities of the five likeliest tokens."""
    errors = []
    for result in generate(llm, random_prompts(), logprobs=5, detokenize=False):
        rows = zip(result.outputs[0].logprobs, log_probabilities(model, result), strict=True)
        errors += [entry.logprob - row[token] for top, row in rows for token, entry in top.items()]
    return torch.stack(errors).abs().max().item()
