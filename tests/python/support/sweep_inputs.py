"""Guesses inputs for any model, from the parameters of its `forward` and its configuration."""

import inspect

import torch

LENGTH = 12
# One whole sequence, one padded on the left, and one on the right.
USED = torch.tensor([[1] * LENGTH, [0] * 3 + [1] * (LENGTH - 3), [1] * (LENGTH - 5) + [0] * 5])
BATCH = len(USED)


def guess_inputs(model):
    """Sets of keywords to try in turn. Each is a padded batch, if the model takes a mask."""
    takes = inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)

    def setting(*names, default=None):
        parts = (getattr(model.config, x, None) for x in model.config.sub_configs)
        for config in (model.config, *parts):
            for name in names:
                if (value := vars(config).get(name) if config else None) is not None:
                    return value
        return default

    def random(*shape):
        return torch.randn(shape, generator=generator)

    tokens = torch.randint(3, 20, (BATCH, LENGTH), generator=generator)
    text = {"input_ids": tokens, "attention_mask": USED}
    extras = [{}]
    if "decoder_input_ids" in takes:
        decoder = {"decoder_input_ids": tokens.flip(0), "decoder_attention_mask": USED.flip(0)}
        extras = [decoder, {"decoder_input_ids": tokens.flip(0)}, {}]

    def guesses():
        if "input_ids" in takes:
            # A model that has an image token refuses images unless the text holds that token.
            if "pixel_values" not in takes or setting("image_token_id", "image_token_index"):
                yield text
            for images in _images(takes, setting, random):
                yield {**images, **text}
            for sounds in _sounds(takes, setting, random):
                yield {**sounds, **text}
            yield text
            yield {**text, "bbox": tokens[..., None].expand(-1, -1, 4)}
        yield from _images(takes, setting, random)
        yield from _sounds(takes, setting, random)
        yield from _series(takes, setting, random)
        first = next(iter(takes))
        for name in dict.fromkeys(["inputs_embeds" if "inputs_embeds" in takes else first, first]):
            states = random(BATCH, LENGTH, setting("hidden_size", "d_model", default=64))
            yield {name: states, "attention_mask": USED}
            yield {name: states}

    for guess in guesses():
        for extra in extras:
            yield {name: x for name, x in {**guess, **extra}.items() if name in takes}


def without_padding(inputs):
    """The inputs without their masks. Many models then give their attention no mask at all."""
    return {name: x for name, x in inputs.items() if not name.endswith("_mask")}


def _first_among(takes, *names):
    return next((name for name in names if name in takes), None)


def _pair(size):
    return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)


def _images(takes, setting, random):
    name = _first_among(takes, "pixel_values", "pixel_values_videos", "hidden_states")
    if name is None:
        return
    channels = setting("num_channels", "in_channels", default=3)
    patch = _pair(setting("patch_size", default=16))
    if grid := _first_among(takes, "grid_thw", "image_grid_thw"):
        grids = {grid: torch.tensor([[1, 4, 4], [1, 2, 4]])}
        for frames in (setting("temporal_patch_size", default=1), 1):
            yield {name: random(24, channels * frames * patch[0] * patch[1]), **grids}
        yield {name: random(24, channels, *patch), **grids}
        yield {name: random(1, 24, channels, *patch), **grids}
    size = _pair(setting("image_size", default=64))
    for height, width in dict.fromkeys([(64, 64) if max(size) > 256 else size, size, (128, 128)]):
        yield {name: random(BATCH, channels, height, width)}
    if frames := setting("num_frames", "frames_per_clip"):
        yield {name: random(1, frames, channels, *size)}


def _sounds(takes, setting, random):
    mask = _first_among(
        takes, "input_features_mask", "feature_attention_mask", "padding_mask", "attention_mask"
    )

    def padding(frames):
        lengths = torch.tensor([[frames], [frames * 3 // 4], [frames // 2]])
        return {mask: torch.arange(frames) < lengths}

    if "input_values" in takes:
        yield {"input_values": random(BATCH, 4000), **padding(4000)}
        yield {"input_values": random(BATCH, 1, 16000)}
    name = _first_among(takes, "input_features", "input_values")
    if name is None:
        return
    widths = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim"
    for width in dict.fromkeys([setting(*widths, "feature_size", default=128), 128, 80]):
        yield {name: random(BATCH, 120, width), **padding(120)}
        yield {name: random(BATCH, width, 120), **padding(120)}
        if positions := setting("max_source_positions"):
            yield {name: random(BATCH, width, 2 * positions)}
        if frames := setting("max_length"):
            yield {name: random(1, frames, width)}


def _series(takes, setting, random):
    if "past_values" in takes:
        steps = setting("context_length", default=32)
        yield {"past_values": random(BATCH, steps, setting("num_input_channels", default=1))}
        yield {"past_values": random(BATCH, 128), "freq": torch.zeros(BATCH, 1, dtype=torch.long)}
