"""A plugin that runs the attention of vLLM's CPU engine on splitcore. SPLITCORE_VLLM=1 turns it on.

vLLM imports this module wherever splitcore is installed. It only logs an error in that import, and
carries on without the plugin. So every check, and every import of vLLM, is inside `register`.
"""

import os

__all__ = ["register"]

# The releases of vLLM that `make test-vllm` has passed on. scripts/test-vllm.sh installs the last.
_TESTED = ("0.33.0",)


def register() -> None:
    """Puts splitcore in place of vLLM's CPU attention back end, if SPLITCORE_VLLM is 1.

    vLLM calls it in each of its processes. It raises if this vLLM is untested or not on the CPU.
    """
    setting = os.environ.get("SPLITCORE_VLLM", "")
    if setting in ("", "0"):
        return
    if setting != "1":
        raise ValueError(f"SPLITCORE_VLLM is {setting!r}; expected 1 or 0")

    from vllm import __version__ as version

    # The interface to back ends is private to vLLM, and changes with most releases.
    if version.partition("+")[0] not in _TESTED:
        raise ImportError(
            f"vLLM's version is {version}; expected {' or '.join(_TESTED)}, which splitcore's "
            "plugin was tested with. Unset SPLITCORE_VLLM to run without the plugin"
        )

    from splitcore._vllm.backend import install

    install()
