"""Kills a training run again and again and checks its stream, then watches two long runs for leaks. Linux only.

A second series of runs saves only from a SIGTERM handler, and has new mixing weights each time.

It exits with 1 if a batch was lost, repeated or changed, a restart missed the last checkpoint, a worker outlived its
trainer, or memory, threads or open files grew.
"""

import argparse
import errno
import json
import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import feedline as fl

RECORDS = 2000
FEATURES = {"id": fl.FixedLenFeature((), np.int64), "x": fl.FixedLenFeature((256,), np.float32)}
MOMENTS = ["while training", "during a save", "while saves fail", "halfway through a write", "while starting"]
PATIENCE_SECONDS = 60
MIXED_BATCH = 32
# How far a measure's usual level at the end may lie above its early peak.
ALLOWED_GROWTH = {"MB": 1.05, "threads": 1, "open files": 1}


class Failure(Exception):
    pass


def write_data(folder):
    rows = {"id": np.arange(RECORDS), "x": np.random.default_rng(0).random((RECORDS, 256), np.float32)}
    fl.Dataset.from_tensor_slices(rows).write_tfrecords(folder / "data" / "train", num_shards=12)


def augment(example, rng):
    return example["id"], example["x"] + rng.random(256, np.float32)


def pipeline(folder, workers, passes=1):
    files = fl.Dataset.list_files(folder / "data", seed=1).repeat(passes)
    records = files.interleave(fl.TFRecordDataset, cycle_length=4, block_length=3, num_parallel_calls=workers)
    examples = records.shuffle(300, seed=2).parse_example(FEATURES)
    return examples.random_map(augment, 3, workers, executor="process").batch(32)


def digests(batches):
    while True:
        for ids, values in batches:
            yield f"{batches.epoch}:{sha256(ids.tobytes() + values.tobytes()).hexdigest()[:16]}"
        batches.next_epoch()


def say(event, step, digest="-"):
    # One short write to a pipe arrives whole or not at all, and no file-size limit applies to it.
    os.write(1, f"{event} {step} {digest}\n".encode())


def train(folder, checkpoints, passes=1, restore_every=None, limit=None, limit_after=0, limit_kills=False):
    """The trainer's process. From `limit_after` steps on, no file may grow beyond `limit` bytes."""
    batches = iter(pipeline(Path(folder), 2, passes).prefetch(4))
    saver, checkpoints = fl.Saver({"data": batches}), Path(folder, checkpoints)
    start = saver.restore(checkpoints) or 0
    say("resumed", start)
    if limit_kills:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    for step, digest in enumerate(digests(batches), start + 1):
        if limit is not None and step == start + 1 + limit_after:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        say("batch", step, digest)
        try:
            saver.save(checkpoints, step)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            say("failed", step)
        else:
            say("saved", step)
        if restore_every and step % restore_every == 0:
            saver.restore(checkpoints)


class Trainer:
    """A running `train`, and what it has said."""

    def __init__(self, folder, checkpoints, **options):
        arguments = json.dumps({"folder": str(folder), "checkpoints": checkpoints, **options})
        # Under a file-size limit, Python itself would leave cut .pyc files behind.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, __file__, "--train", arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        self.changed = threading.Condition()
        self.events, self.counts, self.ended = [], Counter(), False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        # The workers inherit this pipe, so it ends only when they have all gone.
        with self.process.stdout as lines:
            for event, step, digest in map(str.split, lines):
                with self.changed:
                    self.events.append((event, int(step), digest))
                    self.counts[event] += 1
                    self.changed.notify()
        with self.changed:
            self.ended = True
            self.changed.notify()

    def wait_for(self, event, count):
        self._wait(lambda: self.counts[event] >= count or self.ended, f"The trainer hangs before {event!r}")
        if self.counts[event] < count:
            raise Failure(f"The trainer ended by itself, with status {self.process.wait()}")

    def wait_for_end(self):
        self._wait(lambda: self.ended, "The trainer, or a worker that outlived it, is still running")

    def _wait(self, condition, problem):
        with self.changed:
            if not self.changed.wait_for(condition, PATIENCE_SECONDS):
                raise Failure(problem)


@contextmanager
def running(folder, checkpoints, **options):
    trainer = Trainer(folder, checkpoints, **options)
    try:
        yield trainer
    finally:
        trainer.process.kill()
        status = trainer.process.wait()
    trainer.wait_for_end()
    if status != -(signal.SIGXFSZ if options.get("limit_kills") else signal.SIGKILL):
        raise Failure(f"The trainer ended with the unexpected status {status}")


def run_until_killed(folder, moment, rng, startup_seconds):
    steps, options = rng.randint(1, 60), {}
    if moment in ("while saves fail", "halfway through a write"):
        options = {"limit": rng.randrange(400), "limit_after": steps, "limit_kills": moment != "while saves fail"}
    with running(folder, "checkpoints", **options) as trainer:
        if moment == "while starting":
            time.sleep(rng.uniform(0, startup_seconds))
        elif moment == "halfway through a write":
            trainer.wait_for_end()
        elif moment == "while saves fail":
            trainer.wait_for("failed", rng.randint(1, 30))
        else:
            # A save starts as soon as its batch has been announced.
            trainer.wait_for("batch", steps)
            time.sleep(rng.uniform(0, 0.0005 if moment == "during a save" else 0.05))
    return trainer.events


class Ledger:
    """Joins the runs' streams, and holds each batch, saved or not, against that of an unbroken run."""

    def __init__(self, unbroken):
        self.joined, self.expected, self._unbroken = [], [], unbroken
        # A save that a kill interrupted may or may not have taken effect.
        self._may_resume_at = {0}

    def add(self, events):
        for event, step, digest in events:
            if event == "resumed":
                if step not in self._may_resume_at:
                    raise Failure(f"A run resumed at step {step}, not at one of {sorted(self._may_resume_at)}")
                del self.joined[step:]
                self._may_resume_at = {step}
            elif event == "batch":
                self.joined.append(digest)
                self.expected += islice(self._unbroken, max(0, step - len(self.expected)))
                if (len(self.joined), digest) != (step, self.expected[step - 1]):
                    raise Failure(f"Batch {step} is {digest}, and {self.expected[step - 1]} in an unbroken run")
                self._may_resume_at.add(step)
            elif event == "saved":
                self._may_resume_at = {step}
            else:
                self._may_resume_at.remove(step)


def check_kills(folder, kills, rng):
    started = time.monotonic()
    with running(folder, "trial") as trainer:
        trainer.wait_for("batch", 1)
        startup_seconds = time.monotonic() - started
    with iter(pipeline(folder, workers=0)) as unbroken:
        ledger, moments, failed_saves, cut_saves = Ledger(digests(unbroken)), Counter(), 0, 0
        for number, moment in enumerate(islice(cycle(MOMENTS), kills), 1):
            events = run_until_killed(folder, moment, rng, startup_seconds)
            ledger.add(events)
            moments[moment] += 1
            failed_saves += sum(event == "failed" for event, _, _ in events)
            cut_saves += bool(events) and events[-1][0] == "batch"
            if number % 25 == 0:
                print(f"  {number} kills, at step {len(ledger.joined):,}", flush=True)
        with running(folder, "checkpoints") as trainer:
            trainer.wait_for("saved", 100)
        ledger.add(trainer.events)
        epochs = unbroken.epoch + 1
        print(f"{kills} kills: {', '.join(f'{count} {moment}' for moment, count in moments.items())}.")
        print(f"{cut_saves} of them cut a save short, and {failed_saves} other saves failed.")
        print(f"The joined stream of {len(ledger.joined):,} batches equals the unbroken one ({epochs} epochs).")


def train_on_a_mixture(folder, weights, size):
    """Says the numbers in each batch. The handler saves wherever the signal finds the run, mostly in `next`."""
    parts = [fl.Dataset.range(part * size, (part + 1) * size).shuffle(seed=part) for part in range(len(weights))]
    numbers = fl.Dataset.sample_from_datasets(parts, weights, seed=0).map(int, 2).shuffle(1000, seed=1)
    batches, path = iter(numbers.batch(MIXED_BATCH).enumerate(1).prefetch()), Path(folder, "preempted.json")
    if path.exists():
        batches.restore(path)

    def preempted(*_):
        batches.save(path)
        os._exit(0)

    signal.signal(signal.SIGTERM, preempted)
    for step, batch in batches:
        say("batch", step, ",".join(map(str, batch)))
        # It waits to be told to go on, so that a signal finds it near a known step.
        sys.stdin.readline()


def check_preemptions(folder, count, rng):
    """The batch that is in hand when the signal comes counts as delivered, so a run may leave one unsaid."""
    size, said, unsaid, step = count * 20 * MIXED_BATCH, Counter(), 0, 0
    for number in range(count + 1):
        arguments = {"folder": str(folder), "weights": [rng.uniform(0.1, 1) for _ in range(3)], "size": size}
        command = [sys.executable, __file__, "--mix", json.dumps(arguments)]
        stdin = subprocess.PIPE if number < count else subprocess.DEVNULL
        with subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, text=True) as trainer:
            lines = [trainer.stdout.readline()]
            if number < count:
                print("\n" * 38, file=trainer.stdin, flush=True)
                time.sleep(rng.uniform(0, 0.003))
                trainer.terminate()
            lines += trainer.stdout
        if trainer.returncode:
            raise Failure(f"A trainer on a mixture ended with status {trainer.returncode}")
        steps = [int(line.split()[1]) for line in lines]
        if steps[0] - step not in (1, 2) or steps != list(range(steps[0], steps[-1] + 1)):
            raise Failure(f"After step {step}, a preempted run went on with steps {steps[0]} to {steps[-1]}")
        unsaid, step = unsaid + steps[0] - step - 1, steps[-1]
        said.update(value for line in lines for value in line.split()[2].split(","))
    if max(said.values()) > 1 or len(said) + unsaid * MIXED_BATCH != 3 * size:
        raise Failure(f"Of {3 * size:,} mixed elements, {len(said):,} came, in {said.total():,} deliveries")
    print(f"{count} preemptions, each with new weights: none of {3 * size:,} elements was lost or repeated.")
    print(f"{unsaid} of them came while a batch was in hand.")


def usage(pid):
    """What a process and its descendants hold."""
    total, process = Counter(), Path(f"/proc/{pid}")
    threads = list((process / "task").iterdir())
    total["MB"] = int((process / "statm").read_text().split()[1]) * resource.getpagesize() / 1e6
    total["threads"], total["open files"] = len(threads), len(os.listdir(process / "fd"))
    for child in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if int((child / "stat").read_text().rpartition(")")[2].split()[1]) == pid:
                total.update(usage(int(child.name)))
    return total


def growth(samples):
    """For each measure, its peak in the second quarter of the run and its median in the last. The first warms up."""
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        name: (max(sample[name] for sample in early), statistics.median(sample[name] for sample in late))
        for name in ALLOWED_GROWTH
    }


def watch(folder, name, seconds, options):
    samples, count = [], max(80, int(seconds))
    with running(folder, name, **options) as trainer:
        # Until every worker has started and the buffers have reached their size.
        trainer.wait_for("saved", 2000)
        for _ in range(count):
            time.sleep(seconds / count)
            trainer.wait_for("saved", trainer.counts["saved"] + 1)
            samples.append(usage(trainer.process.pid))
            trainer.events.clear()
    return trainer.counts["saved"], growth(samples)


def check_flatness(folder, minutes):
    runs = {"one endless epoch": {"passes": None}, "short epochs and restores": {"restore_every": 100}}
    with ThreadPoolExecutor(len(runs)) as pool:
        results = list(pool.map(lambda name: watch(folder, name, 60 * minutes, runs[name]), runs))
    grown = []
    for name, (steps, levels) in zip(runs, results, strict=True):
        figures = ", ".join(f"{early:.0f} then {late:.0f} {measure}" for measure, (early, late) in levels.items())
        print(f"{steps:,} steps of {name}: {figures}.")
        grown += [f"{key} in {name}" for key, (early, late) in levels.items() if late > early * ALLOWED_GROWTH[key]]
    if grown:
        raise Failure(f"These grew: {', '.join(grown)}")
    print(f"Memory, threads and open files stayed flat for {minutes:g} minutes, workers included.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200, help="0 leaves the kills out (default: 200)")
    parser.add_argument("--minutes", type=float, default=10, help="0 leaves the watch out (default: 10)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="chooses the moments to kill at")
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--mix", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mix:
        return train_on_a_mixture(**options.mix)
    if options.train:
        return train(**options.train)
    if options.kills < 0 or options.minutes < 0:
        parser.error("--kills and --minutes cannot be negative")
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        try:
            if options.kills:
                check_kills(Path(folder), options.kills, random.Random(options.seed))
                check_preemptions(Path(folder), -(-options.kills // 2), random.Random(options.seed))
            if options.minutes:
                check_flatness(Path(folder), options.minutes)
        except Failure as failure:
            return f"FAILED with --seed {options.seed}: {failure}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
