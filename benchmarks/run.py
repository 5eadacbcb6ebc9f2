"""Runs the benchmarks, or those whose suite or name is given, and exits with 1 if one misses its bar.

python benchmarks/run.py [SUITE_OR_NAME ...]
"""

import argparse
import importlib
import sys
from pathlib import Path

import data


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*")
    only = set(parser.parse_args().only)
    suites = [path.stem.removeprefix("bench_") for path in sorted(Path(__file__).parent.glob("bench_*.py"))]
    loaded = suites if not only or only - set(suites) else [suite for suite in suites if suite in only]
    known = [(suite, bench) for suite in loaded for bench in importlib.import_module(f"bench_{suite}").BENCHMARKS]
    if unknown := only - set(suites) - {bench.name for _, bench in known}:
        parser.error(f"{sorted(unknown)} names no benchmark. The suites are {suites}.")
    data.ensure()
    missed = []
    for suite, bench in known:
        if not only or only & {suite, bench.name}:
            met, report = bench.run()
            print(f"{bench.name:28} {report}{'' if met else '  MISSED'}", flush=True)
            missed += [] if met else [bench.name]
    if missed:
        print("Missed:", ", ".join(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
