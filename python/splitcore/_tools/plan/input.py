"""Reads the problem and the machine of `splitcore plan` from its file and its flags."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import splitcore as sc
from splitcore._ascend_fields import BATCH_FIELDS, BUFFER_FIELDS, REDUCER_FIELDS, TILE_FIELDS
from splitcore._fields import Field, check_names, one_of, read_fields
from splitcore._numbers import integer
from splitcore._tools.values import read_number

FORMAT_VERSION = 1
MACHINES = ("cpu", "ascend", "h100")
MASK_KEYS = ("left", "right", "align", "offset", "prefix", "blocks", "block_size")

_MAX_FILE_BYTES = 1 << 28
_ASCEND_SETTINGS = {*TILE_FIELDS, *REDUCER_FIELDS, *BUFFER_FIELDS}
_MACHINE_KEYS = {"machine", "cores", *_ASCEND_SETTINGS}
_COMMON_BATCH_KEYS = {"batch", "kv_heads", "q_lens", "kv_lens"}
# The fields that only a problem in Ascend's form has. Our form has other names for them.
_ASCEND_BATCH_KEYS = BATCH_FIELDS.keys() - _COMMON_BATCH_KEYS
# Giving one of these flags drops the paired key from the file, because that key would contradict
# the flag or change its meaning.
_DISPLACED = {
    "sizes": "pieces",
    "pieces": "sizes",
    "dtype": "element_bytes",
    "q_lens": "q_cumulative",
    "kv_lens": "kv_cumulative",
}
# The results that `Plan.to_dict`, `--json` and the test cases store beside the problem. They are
# ignored, because the problem is planned again.
_RESULT_KEYS = (
    *("isa", "workspace_bytes", "workers", "merges", "pooled"),
    *("visible_pairs", "density", "grid", "spare_blocks", "plans", "expected"),
)


@dataclass(frozen=True)
class Request:
    title: str
    problem: dict[str, Any]  # Not yet checked.
    machine: dict[str, Any]  # Checked: `name`, `cores` and any of Ascend's settings.

    @property
    def is_split(self) -> bool:
        return _is_split(self.problem)

    @property
    def in_ascend_form(self) -> bool:
        return bool(self.problem.keys() & _ASCEND_BATCH_KEYS)

    def check_keys(self, known: list[str]) -> None:
        check_names(self.problem, [*known, *sorted(_MACHINE_KEYS), "title"])


def read_request(file: Path | None, flags: dict[str, Any]) -> Request:
    """Combines the file with the flags, which override it, and separates out the machine."""
    fields = _read_file(file) if file else {}
    lacks_heads = fields.keys() >= _COMMON_BATCH_KEYS and "q_heads" not in fields | flags
    if lacks_heads or fields.keys() & _ASCEND_BATCH_KEYS:
        # Makes `in_ascend_form` true even if the file holds only the keys common to both forms.
        fields.setdefault("group_size", None)
    if fields.keys() & (_ASCEND_BATCH_KEYS | _ASCEND_SETTINGS):
        fields.setdefault("machine", "ascend")
    if "machine" in fields and flags.get("machine", fields["machine"]) != fields["machine"]:
        fields = {name: value for name, value in fields.items() if name not in _MACHINE_KEYS}
    if mask := {name: flags.pop(name) for name in MASK_KEYS if name in flags}:
        flags["mask"] = as_object(fields.get("mask") or {}, "mask") | mask
    for flag in flags.keys() & _DISPLACED:
        fields.pop(_DISPLACED[flag], None)
    fields |= flags

    title = str(fields.pop("title", None) or (file.name if file else ""))
    settings = {name: fields.pop(name) for name in _MACHINE_KEYS & fields.keys()}
    if not fields:
        raise ValueError("there is no problem; expected a file, --q-lens and --q-heads, or --shape")
    return Request(title, fields, _read_machine(settings, _is_split(fields)))


def as_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"{name} is {value!r:.60}; expected a JSON object")
    return value


def _is_split(problem: dict[str, Any]) -> bool:
    return bool(problem.keys() & {"shape", "sizes", "pieces"})


def _read_file(file: Path) -> dict[str, Any]:
    """Returns a JSON file's keys as one flat dict, with any saved results left out.

    The path of a block mask is taken as relative to the file.
    """
    with file.open("rb") as stream:
        data = stream.read(_MAX_FILE_BYTES + 1)
    if data.startswith(b"\x93NUMPY"):
        raise ValueError(f"{file} is a .npy file; expected a JSON problem, or --blocks {file}")
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"{file} is too large; expected at most {_MAX_FILE_BYTES >> 20} MiB")
    try:
        parsed = json.loads(data, parse_float=read_number, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    document = as_object(parsed, str(file))
    if (version := document.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"version is {version!r}; expected {FORMAT_VERSION}")
    for wrapper in ("problem", "input"):
        if wrapper in document:
            problem = as_object(document.pop(wrapper), wrapper)
            beside = [pair for pair in document.items() if pair[0] not in _RESULT_KEYS]
            document = _without_conflicts([*beside, *problem.items()])
    if isinstance(document.get("machine"), dict):
        machine = document.pop("machine")
        machine.pop("model", None)
        document = {"machine": machine.pop("name", None)} | machine | document
    if isinstance(mask := document.get("mask"), dict) and isinstance(mask.get("blocks"), str):
        mask["blocks"] = str(file.parent / mask["blocks"])
    return document


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs as a dict. Refuses a key that has two different values."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if (first := fields.setdefault(key, value)) is not value and first != value:
            raise ValueError(f"{key} is both {first!r:.60} and {value!r:.60}; expected one value")
    return fields


def _read_machine(settings: dict[str, Any], is_split: bool) -> dict[str, Any]:
    name = one_of(*MACHINES)(settings.pop("machine", "cpu"), "machine")
    usual_cores = {"cpu": sc.get_num_threads(), "ascend": 24, "h100": 132}[name]
    fields = {"cores": Field(integer, usual_cores)}
    if name == "ascend":
        fields |= BUFFER_FIELDS if is_split else TILE_FIELDS | REDUCER_FIELDS
    for setting in sorted(settings.keys() - fields.keys()):
        use = "a split" if setting in BUFFER_FIELDS else "attention"
        raise ValueError(f"{setting} is given; expected it only for {use} on an Ascend")
    machine = {"name": name} | read_fields(settings, fields)
    # The reducer settings affect no core's share, so they are checked and then dropped.
    for setting in REDUCER_FIELDS:
        if (count := machine.pop(setting, 1)) < 1:
            raise ValueError(f"{setting} is {count}; expected 1 or more")
    return machine
