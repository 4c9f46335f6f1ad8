"""Compares "splitcore" with "eager" on every model type that can be built tiny.

    python tests/python/support/model_sweep.py [--results FILE] [TYPE ...]

It prints a line for each type, and fails if any of them differs, raises, or ignores the name
without a warning. With `--results`, a second run resumes where the first one stopped.
"""

import argparse
import contextlib
import importlib
import json
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from transformers import AttentionInterface, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.models.auto import modeling_auto

import splitcore.transformers
from sweep_configs import tiny_configs
from sweep_inputs import guess_inputs, without_padding

MOST_PARAMETERS = 60_000_000
TOLERANCE = 1e-3  # Of an output's largest value. A wrong mask moves outputs by 0.1 to 1 of it.
SECONDS_PER_TYPE = 30
AUTO_CLASSES = [
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]


@dataclass
class Result:
    model_type: str
    model_class: str | None = None  # None if the type could not be run under "eager".
    why_not_run: str | None = None
    has_own_table: bool = False  # It was built on "eager" and then switched, as the manual says.
    warnings: int = 0
    served: int = 0
    passed_on: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)  # The largest relative error of each case.
    skipped: dict = field(default_factory=dict)  # The cases that fail under "eager" too.
    faults: list = field(default_factory=list)

    @property
    def verdict(self):
        if self.faults:
            return "FAULT"
        if self.model_class is None:
            return "not run"
        if self.served:
            return "served"
        return "passed on" if self.passed_on else "warned" if self.warnings else "not reached"


def compare(model_type):
    splitcore.transformers.register()
    result = Result(model_type)
    try:
        eager, build, inputs = _working_model(model_type)
    except LookupError as error:
        result.why_not_run = str(error)
        return result
    result.model_class = type(eager).__name__

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            ours = build("splitcore")
        except KeyError:
            result.has_own_table = True
            ours = build("eager")
            ours.set_attn_implementation("splitcore")
    result.warnings = sum("never call splitcore" in str(x.message) for x in caught)

    for name, case in _cases(eager, inputs).items():
        _compare_case(result, name, case, ours, eager)
    if result.warnings > (0 if result.served or result.passed_on else 1):
        result.faults.append(f"{result.warnings} warnings, with {result.served} calls served")
    return result


def _compare_case(result, name, case, ours, eager):
    try:
        with _counting_eager_calls() as eager_calls:
            expected = _run(case, eager, DynamicCache)
    except Exception as error:
        result.skipped[name] = _describe(error)
        return
    splitcore.transformers.stats(reset=True)
    try:
        got = _run(case, ours, splitcore.transformers.Cache)
    except Exception as error:
        result.faults.append(f"{name}: {_describe(error)}")
        return
    stats = splitcore.transformers.stats()
    if stats.served + sum(stats.passed_on.values()) < len(eager_calls):
        result.faults.append(f"{name}: {stats} for {len(eager_calls)} calls under eager")
    if name != "attention weights":
        result.served += stats.served
        result.passed_on = dict(Counter(result.passed_on) + Counter(stats.passed_on))
    result.errors[name] = _largest_error(got, expected)
    if not result.errors[name] <= TOLERANCE:
        result.faults.append(f"{name}: off by {result.errors[name]:.2g}")


def _cases(eager, inputs):
    """The ways to run a model, by name. Each is a function of a model and a cache class."""
    cases = {
        "padded": lambda model, _: model(**inputs),
        "unpadded": lambda model, _: model(**without_padding(inputs)),
        "attention weights": lambda model, _: model(**inputs, output_attentions=True),
    }
    if not eager.can_generate():
        return cases
    prompt = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}

    def generate(model, **options):
        options.update(max_new_tokens=3, do_sample=False, num_beams=1, output_logits=True)
        if model.config.is_encoder_decoder:
            options.update(decoder_start_token_id=2)
        output = model.generate(**prompt, **options, return_dict_in_generate=True)
        return output.get("logits", output) if isinstance(output, Mapping) else output

    def generate_with_cache(model, cache_class):
        if model.config.is_encoder_decoder:
            return generate(model, cache=EncoderDecoderCache(cache_class(), cache_class()))
        return generate(model, cache=cache_class(config=model.config))

    cases["generation"] = lambda model, _: generate(model)
    cases["generation with Cache"] = generate_with_cache
    return cases


def _run(case, model, cache_class):
    torch.manual_seed(0)  # Some models draw noise even in evaluation.
    with torch.no_grad():
        return _tensors_in(case(model, cache_class))


@contextlib.contextmanager
def _counting_eager_calls():
    """Yields a list with an entry for each call that another implementation would have got.

    It also makes boolean masks additive. Grounding DINO passes one, and its eager function adds
    `True` to the scores as 1, which hides nothing. Its default, "sdpa", hides the keys, as we do.
    """
    seen = []
    look_up = AttentionInterface.get_interface

    def counting_look_up(self, name, default):
        function = look_up(self, name, default)

        def counted(*args, **kwargs):
            seen.append(name)
            if len(args) > 4 and args[4] is not None and args[4].dtype is torch.bool:
                hidden = torch.finfo(torch.float32).min
                args = *args[:4], torch.where(args[4], 0.0, hidden), *args[5:]
            return function(*args, **kwargs)

        return counted

    with mock.patch.object(AttentionInterface, "get_interface", counting_look_up):
        yield seen


def _tensors_in(output):
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    return (
        [x for part in output for x in _tensors_in(part)] if type(output) in (list, tuple) else []
    )


def _largest_error(got, expected):
    if [x.shape for x in got] != [x.shape for x in expected]:
        return float("inf")
    errors = [0.0]
    for ours, theirs in zip(got, expected, strict=True):
        ours, theirs = ours.double(), theirs.double()
        usable = theirs.abs() < 1e30  # Not NaN, and not a logit that a mask has hidden.
        if usable.any():
            error = (ours - theirs)[usable].abs().nan_to_num(float("inf")).max()
            errors.append(float(error / theirs[usable].abs().max().clamp(min=1e-30)))
    return max(errors)


def _working_model(model_type):
    """A tiny model on "eager", a function that builds it on any name, and inputs that it takes."""
    reasons = []
    for model_class in _model_classes(model_type):
        for make_config in tiny_configs(model_type):

            def build(attention, model_class=model_class, make_config=make_config):
                torch.manual_seed(0)
                config = make_config()
                return _sharpened(model_class._from_config(config, attn_implementation=attention))

            try:
                with torch.device("meta"):
                    size = model_class._from_config(make_config()).num_parameters()
                if size > MOST_PARAMETERS:
                    raise MemoryError(f"{size} parameters")
                model = build("eager")
                return model, build, _working_inputs(model)
            except Exception as error:
                reasons.append(_describe(error))
    raise LookupError(" | ".join(list(dict.fromkeys(reasons))[:3]) or "no model class")


def _working_inputs(model):
    errors = []
    for inputs in guess_inputs(model):
        try:
            outputs = _run(lambda model, _, inputs=inputs: model(**inputs), model, None)
            if not outputs or outputs[0].isnan().all():
                raise ValueError("the output holds no numbers")
        except Exception as error:
            errors.append(error)
        else:
            return inputs
    raise errors[0]


def _model_classes(model_type):
    """Up to two classes for the type's configuration, those that can generate first."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    names = [table[model_type] for table in AUTO_CLASSES if model_type in table]
    names = [name if isinstance(name, str) else name[0] for name in names]
    classes = []
    with contextlib.suppress(ImportError, AttributeError):
        classes += [getattr(transformers, name) for name in names[:1] + names[-1:]]
    with contextlib.suppress(ImportError):
        modeling = config_class.__module__.replace(".configuration_", ".modeling_")
        classes += [
            x
            for name, x in vars(importlib.import_module(modeling)).items()
            if isinstance(x, type) and issubclass(x, PreTrainedModel) and "PreTrained" not in name
            if x.config_class is config_class
        ]
    return list(dict.fromkeys(classes))[:2]


def _sharpened(model):
    """Redraws the model's weights larger.

    The stock weights make attention nearly uniform and its effect small, which hides faults.
    """
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.is_floating_point() or not weight.numel():
                continue
            if weight.squeeze().ndim > 1:
                inputs = weight.shape[-1] if weight.ndim == 3 else weight[0].numel()
                weight.normal_(0, max(inputs, 16) ** -0.5)
            elif not weight.abs().max() > 0.01:  # Biases, gates and the scales of layers.
                weight.normal_(0, 0.3)
    return model.float().eval()


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class _TimeIsUp(BaseException):
    """A type's time limit has passed. It is no `Exception`, which `_working_model` would catch."""


def _compare_in_time(model_type):
    def give_up(*_):
        raise _TimeIsUp

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_TYPE)
    try:
        return compare(model_type)
    except _TimeIsUp:
        return Result(model_type, why_not_run="too slow")
    except Exception as error:
        return Result(model_type, faults=[_describe(error)])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", help="by default, all of them")
    parser.add_argument("--results", type=Path, help="a file of JSON lines to resume and add to")
    arguments = parser.parse_args()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some defaults name a pretrained backbone.
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    results = {}
    if arguments.results and arguments.results.exists():
        for line in arguments.results.read_text().splitlines():
            result = Result(**json.loads(line))
            results[result.model_type] = result
    for model_type in arguments.types or transformers.CONFIG_MAPPING.keys():
        if model_type in results:
            continue
        result = results[model_type] = _compare_in_time(model_type)
        print(model_type, result.verdict, *result.faults, result.why_not_run or "", flush=True)
        if arguments.results:
            with arguments.results.open("a") as file:
                print(json.dumps(asdict(result)), file=file)
    verdicts = Counter(result.verdict for result in results.values())
    print(dict(verdicts))
    return 1 if verdicts["FAULT"] else 0


if __name__ == "__main__":
    sys.exit(main())
