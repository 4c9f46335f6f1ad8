from importlib.util import find_spec


def installed(*modules: str) -> bool:
    return all(find_spec(module) is not None for module in modules)


def require(extra: str, *modules: str) -> None:
    if not installed(*modules):
        raise ImportError(
            f"splitcore.{extra} needs {' and '.join(modules)}: pip install 'splitcore[{extra}]'"
        )
