#!/usr/bin/env bash
# Runs tests/vllm on vLLM's own wheel, in an environment of its own, because vLLM pins PyTorch and
# takes several GB. It compiles nothing: the extension is the one that `make install-dev` built.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=build/vllm-env
python=$environment/bin/python

version=$(.venv/bin/python -c 'from splitcore.vllm import _TESTED; print(_TESTED[-1])')
echo "Testing on vLLM $version"
[ -x $python ] || .venv/bin/python -m venv --without-pip $environment
.venv/bin/pip --python $python install --quiet "vllm==$version" ml_dtypes pytest rich

# Copy the package, and write its metadata, in which vLLM finds the entry point.
packages=$($python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
rm -rf "$packages"/splitcore "$packages"/splitcore-*.dist-info
cp -r python/splitcore "$packages"
cp "$(.venv/bin/python -c 'from splitcore import _native; print(_native.__file__)')" \
  "$packages"/splitcore
.venv/bin/python -c 'import sys, scikit_build_core.build as backend
backend.prepare_metadata_for_build_wheel(sys.argv[1])' "$packages"

$python -m pytest -q -p no:cacheprovider -o testpaths=tests/vllm "$@"
