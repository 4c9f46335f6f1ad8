#!/usr/bin/env bash
# Builds, tests and times the CUDA kernels on this machine's GPU. It fetches nothing: docs/cuda.md
# lists what the Python in use must have. Arguments name the steps to run after the build.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
all_steps="tests bench memcheck racecheck"
steps=${*:-$all_steps}
for name in $steps; do
  [[ " $all_steps " == *" $name "* ]] || { echo "No step '$name'; expected: $all_steps" >&2; exit 2; }
done
site=$PWD/build/gpu/site

echo "== build"
SPLITCORE_CUDA=ON "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation \
  --upgrade --target "$site" --config-settings=build-dir=build/gpu/cmake .
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# The tests would be skipped without a GPU.
"$python" - <<'END'
import splitcore, torch
print(splitcore.__file__)
if not torch.cuda.is_available():
    raise SystemExit("PyTorch finds no GPU")
print(torch.cuda.get_device_name())
END

# One run should show every fault, so a failed step does not stop the next.
failed=()
step() {
  [[ " $steps " == *" $1 "* ]] || return 0
  echo "== $1"
  "${@:2}" || failed+=("$1")
}
tests=("$python" -m pytest -q -m cuda --tb=short tests/python/gpu)
# Each tensor gets an allocation of its own, whose ends the tool knows. Graphs need PyTorch's cache.
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1
  --report-api-errors no --kernel-name kns=splitcore --tool)

step tests "${tests[@]}"
step bench "$python" bench/gpu.py
step memcheck "${sanitizer[@]}" memcheck "${tests[@]}" -k "not graph"
step racecheck "${sanitizer[@]}" racecheck "${tests[@]}" \
  -k "one_paged_batch or mla or visible_ones or each_kernel"

if [ ${#failed[@]} -gt 0 ]; then
  printf 'Failed: %s\n' "${failed[@]}"
  exit 1
fi
