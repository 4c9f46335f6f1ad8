#!/usr/bin/env bash
# Runs the core and PyTorch tests on the oldest packages that pyproject.toml allows, in an
# environment of their own. It compiles nothing: the extension is the one that `make install-dev`
# built. Arguments go to pytest, in place of the usual test files.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=build/oldest
python=$environment/bin/python

# "torch>=2.6" becomes "torch==2.6".
mapfile -t floors < <(grep -E '^(dependencies|torch) = ' pyproject.toml |
  grep -oE '[a-z_]+>=[0-9.]+' | sed 's/>=/==/')
echo "Testing on ${floors[*]}"
.venv/bin/python -m venv --without-pip $environment
.venv/bin/pip --python $python install --quiet --no-compile "${floors[@]}" \
  einops expecttest hypothesis pytest pytest-xdist setuptools

package=$($python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/splitcore
rm -rf "$package"
cp -r python/splitcore "$package"
cp "$(.venv/bin/python -c 'from splitcore import _native; print(_native.__file__)')" "$package"

[ $# -gt 0 ] || set -- \
  tests/python/core/test_{errors,hard_cases,merge,numpy_arrays,plan,quantize,split,write_kv}.py \
  tests/python/pytorch/test_{array_kinds,autograd,torch,torch_ops,torch_split,tracing}.py \
  tests/python/core/test_block_masks.py tests/python/pytorch/test_flex_{attention,patch}.py \
  tests/python/pytorch/test_{patch_options,varlen_attn}.py tests/python/compat/test_flash_attn.py
$python -m pytest -q -p no:cacheprovider --numprocesses=auto --maxprocesses=4 --dist=loadfile "$@"
