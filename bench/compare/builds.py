"""Builds a commit beside the working tree, and runs either build in a child process."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


def build_commit(commit: str) -> Path:
    """Installs the commit under build/compare, unless it is there already. Returns its folder."""
    command = ["git", "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
    full_hash = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    if not full_hash:
        raise ValueError(f"REF is {commit!r}; expected a commit of this repository")
    source, site = (ROOT / "build/compare" / full_hash / name for name in ("source", "site"))
    if not site.exists():
        print(f"Building {commit}", file=sys.stderr)
        source.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", full_hash], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run(
            [*pip, "--no-build-isolation", "--target", site, source],
            env=os.environ | {"SPLITCORE_CUDA": "OFF"},
            check=True,
        )
    return site


class Build:
    """A process that has imported the build in `site`, or with None the working tree's."""

    def __init__(self, site: Path | None) -> None:
        command, environment = [sys.executable], dict(os.environ)
        if site is not None:
            # -S skips the import hook through which an editable install finds the working tree.
            command.append("-S")
            environment["PYTHONPATH"] = os.pathsep.join([str(site), *sys.path[1:]])
        self._process = subprocess.Popen(
            [*command, Path(__file__).with_name("worker.py")],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, function: str, *arguments: object) -> Any:
        """Calls a method of `worker.Worker` in that process, and returns its result."""
        assert self._process.stdout is not None
        print(json.dumps([function, *arguments]), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"{function}{arguments} failed with the error above")
        return json.loads(answer)

    def __enter__(self) -> "Build":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
