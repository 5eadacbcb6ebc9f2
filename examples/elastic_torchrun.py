"""Trains under torchrun, is killed, and goes on with another number of processes to the same weights.

    python examples/elastic_torchrun.py

The global batch stays the same, so each step sees the same examples, with the same noise, on any number of ranks.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import feedline as fl

GLOBAL_BATCH, STEPS, SAVE_EVERY = 24, 60, 10
FEATURES = {"x": fl.FixedLenFeature((8,), np.float32), "y": fl.FixedLenFeature((), np.float32)}


def add_noise(row, rng):
    return row["x"] + rng.normal(0, 0.1, 8).astype(np.float32), row["y"]


def train(folder, checkpoint, die_at):
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batches = iter(
        fl.TFRecordDataset(folder / "*.tfrecord", index=True, index_dir=folder / "indexes")
        .shuffle(seed=0)
        .repeat()
        .shard(ranks, rank)
        .parse_example(FEATURES)
        .random_map(add_noise, seed=0)
        .batch(GLOBAL_BATCH // ranks)
        .prefetch()
    )
    torch.manual_seed(0)
    model, first_step = torch.nn.Linear(8, 1), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        batches.load_state_dict(saved["data"])
        first_step = saved["step"]
    if rank == 0:
        print(f"  {ranks} ranks start at step {first_step}", flush=True)
    for step in range(first_step + 1, STEPS + 1):
        x, y = map(torch.from_numpy, next(batches))
        model.zero_grad()
        torch.nn.functional.mse_loss(model(x).squeeze(1), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.data -= 0.02 * parameter.grad / ranks
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        # Any one rank's state serves for all.
        if step % SAVE_EVERY == 0 and rank == 0:
            torch.save({"model": model.state_dict(), "data": batches.state_dict(), "step": step}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)
    dist.destroy_process_group()


def torchrun(ranks, folder, checkpoint, die_at=-1):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [*launcher, __file__, folder, folder / checkpoint, str(die_at)]
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    if die_at >= 0 and "SIGKILL" in done.stderr:
        print(f"  killed at step {die_at}", flush=True)
    elif done.returncode:
        sys.exit(done.stderr)
    return torch.load(folder / checkpoint)["model"]["weight"]


def main(folder):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 8)).astype(np.float32)
    for shard, rows in enumerate(np.array_split(x, 3)):
        with fl.TFRecordWriter(folder / f"{shard}.tfrecord") as writer:
            for row in rows:
                writer.write(fl.encode_example({"x": row, "y": float(row @ np.arange(8))}))
    print("Unbroken:", flush=True)
    unbroken = torchrun(1, folder, "unbroken.pt")
    print("Killed twice:", flush=True)
    torchrun(4, folder, "elastic.pt", die_at=25)
    torchrun(2, folder, "elastic.pt", die_at=47)
    difference = (torchrun(3, folder, "elastic.pt") - unbroken).abs().max()
    if difference > 1e-5:
        sys.exit(f"The final weights differ by {difference:.1e}")
    print(f"The final weights are the same within rounding: they differ by at most {difference:.1e}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
