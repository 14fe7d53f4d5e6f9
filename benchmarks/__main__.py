"""Runs every CPU benchmark but the soak, or one: `python -m benchmarks steps ResNet-9`."""

import importlib
import sys

GROUPS = ("steps", "epochs", "startup", "scaling", "loader", "transforms", "photos")
ON_REQUEST = ("soak",)

if __name__ == "__main__":
    chosen = [sys.argv.pop(1)] if sys.argv[1:] else GROUPS
    if not set(chosen) <= {*GROUPS, *ON_REQUEST}:
        sys.exit(f"there is no benchmark {chosen[0]}: expected one of {', '.join(GROUPS + ON_REQUEST)}")
    for group in chosen:
        importlib.import_module(f"benchmarks.{group}").main()
