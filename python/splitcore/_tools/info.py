"""Show the instruction sets and threads in use."""

import argparse
import json

import splitcore as sc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    facts = sc.info()
    if arguments.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        print(f"{name:<12}{', '.join(value) if isinstance(value, list) else value}")
