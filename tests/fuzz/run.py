"""Builds the C extensions with AddressSanitizer and UBSan, and compares them with the Python ones on random calls.

A finding names a kernel and a seed; `--kernel NAME --seed N` starts from that call again. Keep its input as a test.
"""

import argparse
import importlib.util
import itertools
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES, BUILT = ROOT / "formats" / "native", ROOT / "build" / "fuzz"
LAST_CALL = BUILT / "last-call.txt"
COMPILER = os.environ.get("CC", "gcc")


def build() -> None:
    BUILT.mkdir(parents=True, exist_ok=True)
    flags = "-shared -fPIC -g -O1 -ffp-contract=off -fno-omit-frame-pointer "
    flags += "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    warnings = "-Wall -Wextra -Wno-unused-parameter -Werror"
    python = ["-DPy_LIMITED_API=0x030B0000", "-isystem", sysconfig.get_path("include")]
    command = [COMPILER, *flags.split(), *warnings.split(), *python]
    subprocess.run([*command, "-c", *sorted(SOURCES.glob("*.c"))], cwd=BUILT, check=True)
    objects = [BUILT / f"{path.stem}.o" for path in sorted(SOURCES.glob("*.c"))]
    subprocess.run([*command, *objects, "-o", BUILT / "_native.abi3.so"], check=True)
    jpeg = [*sorted(SOURCES.glob("jpeg/*.c")), *objects, "-ljpeg"]
    subprocess.run([*command, *jpeg, "-o", BUILT / "_jpeg.abi3.so"], check=True)


def load(name: str):
    spec = importlib.util.spec_from_file_location(name, BUILT / f"{name}.abi3.so")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def run_sanitized() -> int:
    runtime = subprocess.check_output([COMPILER, "-print-file-name=libasan.so"], text=True).strip()
    # Python's own allocator would hide the edges of small objects, and it keeps memory at exit by design.
    environment = {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, __file__, "--sanitized", *sys.argv[1:]]
    LAST_CALL.write_text("nothing")
    status = subprocess.run(command, env=os.environ | environment, check=False).returncode
    if status:
        print(f"Failed. The last call was: {LAST_CALL.read_text().strip()}", file=sys.stderr)
    return status


def fuzz(seconds: float, first_seed: int, kernel: str | None) -> None:
    sys.path.insert(0, str(ROOT / "tests" / "support"))
    import jpeg_cases
    import kernel_cases

    native, jpeg = load("_native"), load("_jpeg")
    # The Example parser and the JPEG extension have the most paths by far.
    names = [kernel] if kernel else [*kernel_cases.ARGUMENTS, *["parse_examples"] * 5, *["render_jpegs"] * 3]
    deadline = time.monotonic() + seconds
    with LAST_CALL.open("wb", buffering=0) as last_call:
        for seed, name in enumerate(itertools.cycle(names), first_seed):
            os.pwrite(last_call.fileno(), f"--kernel {name} --seed {seed}".ljust(80).encode(), 0)
            if name == "render_jpegs":
                jpeg_cases.compare(jpeg, seed)
            else:
                kernel_cases.compare(native, name, seed)
            if time.monotonic() > deadline:
                break
    print(f"{seed - first_seed + 1:,} calls from seed {first_seed}: no findings")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=time.time_ns() // 1000)
    parser.add_argument("--kernel")
    parser.add_argument("--sanitized", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sanitized:
        fuzz(options.seconds, options.seed, options.kernel)
        return 0
    build()
    return 1 if run_sanitized() else 0


if __name__ == "__main__":
    sys.exit(main())
