"""The types that the package declares agree with what it does at run time."""

import ast
import enum
import inspect
import re
import subprocess
import sys

import pytest

import splitcore as sc
from repository import ROOT
from splitcore import _native
from splitcore._attention import AttentionKeywords
from splitcore._call import RunKeywords


def is_public(name):
    return not name.startswith("_") or name in ("__init__", "__version__")


def declared_in(scope):
    """The public declarations of a module or class of the stub, by name."""
    declarations = {}
    for node in scope.body:
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.AnnAssign(target=ast.Name(id=name))
                | ast.Assign(targets=[ast.Name(id=name)])
            ) if is_public(name):
                declarations[name] = node
    return declarations


def defined_in(scope):
    """The public members of the built module or of one of its classes, by name."""
    if isinstance(scope, enum.EnumMeta):
        return dict(scope.__members__)
    members = {name: value for name, value in vars(scope).items() if is_public(name)}
    # nanobind gives a class without a constructor an `__init__` that only raises.
    if not hasattr(members.get("__init__"), "__nb_signature__"):
        members.pop("__init__", None)
    return members


def parameters_of(definition):
    """A parsed function's parameters without their types, such as "q, scale=1.0"."""
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(definition.args)


def parsed_signature(function):
    ((text, _, defaults),) = function.__nb_signature__
    # nanobind writes \0, \1 and so on in place of the defaults.
    text = re.sub(r"\\=?(\d+)", lambda found: repr(defaults[int(found[1])]), text)
    # Its types for arrays, such as ndarray[dtype=uint8], are not valid Python.
    text = re.sub(r"(ndarray|ArrayLike)\[[^]]*]", "object", text)
    return ast.parse(f"{text}: ...").body[0]


STUB = ast.parse((ROOT / "python/splitcore/_native.pyi").read_text())
CLASSES = [node for node in declared_in(STUB).values() if isinstance(node, ast.ClassDef)]


@pytest.mark.parametrize("stub", [STUB, *CLASSES], ids=lambda node: getattr(node, "name", "module"))
def test_the_stub_matches_the_built_module(stub):
    declared = declared_in(stub)
    defined = defined_in(_native if stub is STUB else getattr(_native, stub.name))
    assert set(declared) == set(defined)

    declared_parameters = {
        name: parameters_of(node)
        for name, node in declared.items()
        if isinstance(node, ast.FunctionDef)
    }
    defined_parameters = {
        name: parameters_of(parsed_signature(value))
        for name, value in defined.items()
        if hasattr(value, "__nb_signature__")
    }
    assert declared_parameters == defined_parameters


@pytest.mark.parametrize(
    ("function", "keywords"),
    [(sc.Plan.run, RunKeywords), (sc.attention, AttentionKeywords)],
    ids=["run", "attention"],
)
def test_the_overloads_have_the_functions_keywords(function, keywords):
    parameters = inspect.signature(function).parameters.values()
    keyword_only = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert set(keywords.__annotations__) == keyword_only - {"return_lse", "out", "out_dtype"}
    assert not any(each.kind is each.VAR_KEYWORD for each in parameters)


USER_CODE = """
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import splitcore as sc

Halves = NDArray[np.float16]

def use(q: Halves, k: sc.Quantized, either: Halves | sc.Quantized, plan: sc.Plan) -> None:
    assert_type(sc.attention(q, k, k, scale=0.5), Halves)
    assert_type(plan.run(q, k, k, scale=0.5), Halves)
    # lse is float32, and so is not of q's type. Nor is the result with `out_dtype`.
    assert_type(sc.attention(q, k, k, return_lse=True), tuple[Halves, Any])
    assert_type(plan.run(q, k, k, return_lse=True), tuple[Halves, Any])
    assert_type(sc.merge([q], [q]), tuple[Halves, Any])
    assert_type(sc.attention(q, k, k, out_dtype="float32"), Any)
    assert_type(plan.run(q, k, k, out_dtype="float32", return_lse=True), tuple[Any, Any])
    assert_type(sc.attention(k, k, k), Any)
    sc.attention(either, k, k).mean()
    # Strict mypy reports an ignore that is not needed, so these two lines must be errors.
    sc.attention(q, k, k, scael=0.5)  # type: ignore[call-overload]
    plan.run(q, k, k, scael=0.5)  # type: ignore[call-overload]
"""
# PyTorch's types are slow to read, and the code above needs none of them.
MYPY_CONFIG = f"""
[mypy]
strict = True
mypy_path = {ROOT / "python"}
follow_imports = silent

[mypy-torch.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def test_mypy_infers_results_and_refuses_a_misspelt_keyword(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    command = [sys.executable, "-m", "mypy", "user.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
