"""The child process that runs one build. Requests and answers are lines of JSON."""

import json
import sys
import time
from types import ModuleType

from builds import ROOT

import splitcore as sc
from splitcore import _native


class Worker:
    def instruction_sets(self) -> list[str]:
        return list(sc.info()["isas"])

    def missing_features(self) -> dict[str, str]:
        """Returns what this build lacks, by the group of rows that needs it."""
        missing = {}
        if not hasattr(sc, "attention_backward"):
            missing["training"] = "gradients"
        if not hasattr(sc, "select_blocks"):
            missing["block-sparse"] = "block-sparse attention"
        return missing

    def hash_results(self, isa: str, calls: int) -> dict[str, list[str]]:
        from seeded_calls import hash_results

        usual = sc.info()["isa"]
        _native.use_isa(isa)
        digests = hash_results(calls)
        _native.use_isa(usual)
        return digests

    def prepare_row(self, name: str) -> float:
        """Makes the row's data and checks its result. Returns the seconds that one call took."""
        from splitcore._bench.catalog import select_workloads
        from splitcore._bench.workload import OURS

        self._run = select_workloads([name])[0].prepare().runs[OURS]
        return self.time_row(1)

    def time_row(self, calls: int) -> float:
        from splitcore._bench.timing import SETTLE_SECONDS, seconds_per_call

        time.sleep(SETTLE_SECONDS)
        return seconds_per_call(self._run, calls)


def use_working_trees_workloads() -> None:
    """Makes this build import the working tree's benchmark rows and the tests' random calls."""
    package = sys.modules["splitcore._bench"] = ModuleType("splitcore._bench")
    package.__path__ = [str(ROOT / "python/splitcore/_bench")]
    sys.path.append(str(ROOT / "tests/python/support"))


if __name__ == "__main__":
    use_working_trees_workloads()
    worker = Worker()
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, function)(*arguments)), flush=True)
