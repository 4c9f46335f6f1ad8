"""Draws calls that combine every option. Slots that are not in use hold NaN where they can."""

import numpy as np

import splitcore as sc
from arrays import DTYPES, scrambled
from reference import CODE_DTYPES


class RandomCall:
    dtypes = DTYPES
    widths = (1, 3, 8, 16, 24, 32, 59, 64, 72, 128, 160)
    v_widths = (5, 17, 40, 96)
    query_limits = (1, 1, 4, 30, 130)
    key_limits = (5, 70, 330)
    has_caches = True  # Whether calls may have pages, a shared prefix and quantised operands.

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        self.layout = self.pick("bhsd", "bshd", "thd")
        self.dtype = self.pick(*self.dtypes)
        self.batch = self.pick(1, 2, 3, 5)
        self.kv_heads = self.pick(1, 2, 3)
        self.heads = self.kv_heads * self.pick(1, 1, 2, 3, 4, 7)
        self.width = self.pick(*self.widths)
        self.v_width = self.pick(self.width, self.width, *self.v_widths)
        most_queries = self.pick(*self.query_limits)
        self.q_lens = [
            int(rng.integers(self.pick(0, 1, 1), most_queries + 1)) for _ in range(self.batch)
        ]
        most_keys = self.pick(*self.key_limits)
        self.kv_lens = [
            self.pick(0, *rng.integers(1, most_keys, 7).tolist()) for _ in range(self.batch)
        ]
        self.format = (
            self.pick(*CODE_DTYPES, "int8") if self.has_caches and self.chance(0.4) else None
        )
        self.options = {"layout": self.layout, "q_lens": self.q_lens, "kv_lens": self.kv_lens}
        self._draw_operands()
        self._draw_mask()
        self._draw_scoring()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def plan(self, workers, kv_lens=None, **fields):
        """A plan for the call, and the options that are left for `run`."""
        plan = sc.plan(
            q_lens=self.q_lens,
            kv_lens=kv_lens or self.kv_lens,
            q_heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.width + self.extra_width,
            v_dim=self.v_width,
            dtype=self.dtype,
            kv_format=self.format,
            shared_prefix_len=self.shared_keys,
            batch_invariant=self.options["batch_invariant"],
            workers=workers,
            **{"mask": self.options["mask"], **fields},
        )
        return plan, {n: x for n, x in self.options.items() if n not in ("mask", "batch_invariant")}

    def _padded_slots(self, lens, starts_name):
        """Booleans [batch, slots], true for the slots in use. In layout "thd" the batch is 1."""
        if self.layout == "thd":
            return np.ones((1, sum(lens)), bool)
        starts = self.rng.integers(0, 9, self.batch) * self.chance(0.4)
        if starts.any():
            self.options[starts_name] = starts.tolist()
        slots = np.arange(max(starts + lens) + self.pick(0, 0, 3))
        return (slots >= starts[:, None]) & (slots < (starts + lens)[:, None])

    def _paged_slots(self):
        size = self.pick(1, 3, 16, 50)
        counts = [-(-length // size) for length in self.kv_lens]
        free = self.rng.permutation(sum(counts) + 2).tolist()
        used = np.zeros((len(free), size), bool)
        table = np.full((self.batch, max(counts) + 1), -1, self.pick(np.int32, np.int64))
        for sequence, length in enumerate(self.kv_lens):
            for index in range(counts[sequence]):
                page = table[sequence, index] = free.pop()
                used[page, : length - index * size] = True
        self.options["page_table"] = scrambled(table, self.rng)
        return used

    def _operand(self, used, heads, width, format=None, pool=False):
        values = self.rng.standard_normal((len(used), heads, used.shape[1], width))
        is_mx = format is not None and format.startswith("mx")
        per = "token" if is_mx else self.pick("token", "token", "tensor", "head", "channel")
        block_axis = self.pick("dim", "tokens") if is_mx else "dim"
        if format is None or (per, block_axis) == ("token", "dim"):
            values.swapaxes(1, 2)[~used] = np.nan
        values = (values if self.layout == "bhsd" else values.swapaxes(1, 2)).astype(self.dtype)
        values = values[0] if self.layout == "thd" and not pool else values
        if format is None:
            return scrambled(values, self.rng)
        packed = sc.quantize(values, format, per, block_axis, self.layout)
        scale, offset = packed.scale, None
        if not is_mx and format != "fp8_e5m2" and self.chance(0.3):
            scale = scale.astype(self.pick(*DTYPES))
            offset = self.rng.uniform(-2, 2, self.pick(scale.shape, (), (width,))).astype(
                np.float32
            )
        return sc.Quantized(
            scrambled(packed.data, self.rng),
            scrambled(scale, self.rng),
            format=format,
            offset=offset,
            block_axis=block_axis,
            width=width,
        )

    def _draw_operands(self):
        paged = self.has_caches and self.chance(0.35)
        q_slots = self._padded_slots(self.q_lens, "q_starts")
        kv_slots = self._paged_slots() if paged else self._padded_slots(self.kv_lens, "kv_starts")
        q_format = self.format if self.chance(0.2) else None
        self.q = self._operand(q_slots, self.heads, self.width, q_format)
        self.k = self._operand(kv_slots, self.kv_heads, self.width, self.format, paged)
        if self.format is None and self.v_width <= self.width and self.chance(0.3):
            self.v = self.k[..., : self.v_width]
        else:
            v_format = self.pick(self.format, self.format, self.format and "int8", None)
            self.v = self._operand(kv_slots, self.kv_heads, self.v_width, v_format, paged)

        self.extra_width = self.pick(4, 16, 33) if self.chance(0.2) else 0
        if self.extra_width:
            k_heads, k_format = self.pick(1, self.kv_heads), self.pick(None, self.format)
            self.options["qk_extra"] = (
                self._operand(q_slots, self.heads, self.extra_width),
                self._operand(kv_slots, k_heads, self.extra_width, k_format, paged),
            )
        self.shared_keys = self.pick(0, 1, 21, 150) if self.has_caches and self.chance(0.35) else 0
        if self.shared_keys or (self.has_caches and self.chance(0.05)):
            slots = np.ones((1, self.shared_keys), bool)
            format = (
                self.pick(None, self.format)
                if not self.extra_width or self.width % 32 == 0
                else None
            )
            self.options["shared_prefix"] = (
                self._operand(slots, self.kv_heads, self.width + self.extra_width, format),
                self._operand(slots, self.kv_heads, self.v_width, format),
            )
        packed = self.layout == "thd"
        self.mask_shape = (
            self.batch,
            self.heads,
            max(self.q_lens) if packed else q_slots.shape[1],
            self.shared_keys + (max(self.kv_lens) if packed or paged else kv_slots.shape[1]),
        )

    def _broadcast_shape(self):
        shape = [size if self.chance(0.7) else 1 for size in self.mask_shape]
        return shape[self.pick(0, 0, 1, 2, 3) :]

    def _hidden(self, shape):
        """Booleans that are true for hidden keys: scattered ones, or whole runs of 64."""
        if self.chance(0.5):
            return self.rng.random(shape) < self.pick(0.1, 0.9)
        stretch = np.arange(shape[-1]) // 64
        return (self.rng.random((*shape[:-1], 1)) < 0.5) ^ (stretch % 2 == 0)

    def _draw_mask(self):
        def field(*choices):
            each = [self.pick(*choices) for _ in range(self.batch)]
            return each if self.chance(0.3) else each[0]

        fields = {"align": self.pick("bottom_right", "top_left")}
        for name, probability, choices in [
            ("left", 0.35, (0, 3, 40, 200, -2)),
            ("right", 0.6, (0, 0, 0, 5, -3)),
            ("offset", 0.2, (0, 7, -7, 100)),
            ("prefix", 0.2, (0, 2, 37)),
        ]:
            if self.chance(probability):
                fields[name] = field(*choices)
        if self.chance(0.2):
            shape = (self.pick(1, self.batch), max(self.q_lens), max(self.q_lens))
            fields["tree"] = scrambled(self.rng.random(shape) < 0.6, self.rng)
        if self.chance(0.25):
            fields["keep"] = scrambled(~self._hidden(self._broadcast_shape()), self.rng)
        self.options["mask"] = sc.Mask(**fields)
        self.options["batch_invariant"] = self.chance(0.2)

    def _draw_scoring(self):
        rng, options = self.rng, self.options
        if self.chance(0.2):
            options["scale"] = self.pick(0.05, -0.25, 0.0)
        if self.chance(0.25):
            shape = self._broadcast_shape()
            bias = np.where(
                self._hidden(shape), -np.inf, rng.standard_normal(shape) * self.pick(0, 1)
            )
            options["bias"] = scrambled(bias.astype(self.pick(*DTYPES, np.float64)), rng)
        if self.chance(0.2):
            options["softcap"] = self.pick(0.5, 30.0, 1e4)
        if self.chance(0.2):
            slopes = rng.uniform(0, 0.1, self.pick((self.heads,), (self.batch, self.heads)))
            options["alibi_slopes"] = scrambled(slopes.astype(self.pick(*DTYPES)), rng)
        if self.chance(0.2):
            options["sinks"] = scrambled(rng.standard_normal(self.heads).astype(self.dtype), rng)
