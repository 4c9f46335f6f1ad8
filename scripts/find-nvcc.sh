#!/usr/bin/env bash
# Prints the path of an nvcc. If there is none, it first installs NVIDIA's own from PyPI into build/.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v nvcc && exit 0
toolkit=$PWD/build/toolkit/nvidia/cu13
if [ ! -x "$toolkit/bin/nvcc" ]; then
  python3 -m pip install --quiet --target build/toolkit 'cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*' >&2
  # The wheels leave out the names that nvcc and CMake look for.
  ln -s lib "$toolkit/lib64"
  ln -s libcudart.so.13 "$toolkit/lib/libcudart.so"
fi
echo "$toolkit/bin/nvcc"
