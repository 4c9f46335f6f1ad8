"""The `splitcore` command."""

import argparse
import sys
from collections.abc import Sequence

import splitcore as sc
from splitcore._tools import bench, demo, info
from splitcore._tools.plan import command as plan


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="splitcore", description=sc.__doc__)
    parser.add_argument("--version", action="version", version=sc.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("demo", demo), ("plan", plan), ("bench", bench), ("info", info)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"splitcore: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
