"""Pre-trains a tiny language model on raw files under torchrun, on a changing number of ranks.

    python examples/pretrain.py

The run is killed on 4 ranks, goes on with 2 and then 3, and reaches the weights of an unbroken run. Then a new corpus
joins it. Each rank reads and tokenizes only its share, and nothing is indexed or counted beforehand.
"""

import gzip
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist

import feedline as fl

# Every rank count that the job may use divides both.
LANES, GLOBAL_BATCH = 12, 24
LENGTH, SAVE_EVERY, END_OF_TEXT = 64, 10, 256
WEIGHTS = {"web": 0.6, "books": 0.25, "code": 0.15}
LATER_WEIGHTS = {"web": 0.3, "books": 0.1, "code": 0.1, "sums": 0.5}


def tokenize(row):
    """Bytes stand in for a real tokenizer's ids."""
    return np.array([*row["text"].encode(), END_OF_TEXT])


def packed_rows(folder, weights):
    def source(name):
        kind = fl.ParquetDataset if name == "code" else fl.JsonLinesDataset
        return kind(folder / name).shuffle_files(seed=0)

    sources = {name: source(name) for name in weights}

    def make_lane(lane):
        corpora = {name: lane.share(ds).repeat().shuffle(20, seed=0).map(tokenize) for name, ds in sources.items()}
        return fl.Dataset.mix(corpora, weights, size=len).pack(LENGTH)

    return fl.Dataset.from_lanes(make_lane, LANES)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(END_OF_TEXT + 1, 16)
        self.recurrence = torch.nn.GRU(16, 32, batch_first=True)
        self.head = torch.nn.Linear(32, END_OF_TEXT + 1)

    def forward(self, tokens):
        logits = self.head(self.recurrence(self.embedding(tokens[:, :-1]))[0])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(folder, run, weights, steps, die_at):
    dist.init_process_group("gloo")
    rank, ranks, checkpoints = dist.get_rank(), dist.get_world_size(), Path(folder, run)
    batches = iter(packed_rows(Path(folder), weights).shard(ranks, rank).batch(GLOBAL_BATCH // ranks).prefetch())
    saver = fl.Saver({"train": batches}, rank=rank, num_ranks=ranks)
    torch.manual_seed(0)
    model = Model().double()
    if start := saver.restore(checkpoints) or 0:
        model.load_state_dict(torch.load(checkpoints / f"model-{start}.pt"))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    if rank == 0:
        checkpoints.mkdir(exist_ok=True)
        print(f"  {ranks} ranks start at step {start}", flush=True)
    for step in range(start + 1, steps + 1):
        loss = parallel(torch.from_numpy(next(batches)["tokens"]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if step % SAVE_EVERY == 0:
            # A step exists once every rank has saved its part, so rank 0 writes the model first.
            if rank == 0:
                torch.save(model.state_dict(), checkpoints / f"model-{step}.pt")
            saver.save(checkpoints, step)
    if rank == 0:
        (members,) = [row["members"] for row in batches.stats() if row["stage"] == "mix"]
        total = sum(member["size"] for member in members.values())
        shares = ", ".join(f"{name} {member['size'] / total:.0%}" for name, member in members.items())
        print(f"  step {steps}: loss {loss.item():.2f}; tokens on rank 0: {shares}", flush=True)
    dist.destroy_process_group()


def torchrun(ranks, folder, run, weights=WEIGHTS, steps=60, die_at=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [*launcher, __file__, json.dumps([str(folder), run, weights, steps, die_at])]
    done = subprocess.run(command, env=os.environ | loopback, stderr=subprocess.PIPE, text=True)
    if die_at and "SIGKILL" in done.stderr:
        print(f"  killed at step {die_at}", flush=True)
    elif done.returncode:
        sys.exit(done.stderr)


def write_corpora(folder):
    """Made-up text, in shards of very unequal sizes."""
    rng = random.Random(0)
    words = ["the", "a", "river", "stone", "runs", "under", "old", "light", "and", "sleeps"]
    phrases = {
        "web": lambda: rng.choice(words),
        "books": lambda: " ".join(rng.choices(words, k=5)).capitalize() + ".",
        "code": lambda: f"x{rng.randrange(9)} = f({rng.randrange(99)});",
        "sums": lambda: f"{(n := rng.randrange(9))}+1={n + 1}",
    }
    for name, phrase in phrases.items():
        (folder / name).mkdir()
        for shard in range(3 if name == "code" else 30):
            count = rng.choice([10, 40, 300])
            rows = [{"text": " ".join(phrase() for _ in range(rng.randint(2, 20)))} for _ in range(count)]
            lines, path = "".join(f"{json.dumps(row)}\n" for row in rows).encode(), folder / name / f"{shard:02}"
            if name == "code":
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"{path}.parquet", row_group_size=5)
            elif name == "books":
                path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(lines))
            else:
                path.with_suffix(".jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))


def main(folder):
    write_corpora(folder)
    print("Unbroken:", flush=True)
    torchrun(1, folder, "unbroken")
    print("Killed twice:", flush=True)
    torchrun(4, folder, "elastic", die_at=25)
    torchrun(2, folder, "elastic", die_at=47)
    torchrun(3, folder, "elastic")
    unbroken, elastic = (torch.load(folder / run / "model-60.pt") for run in ("unbroken", "elastic"))
    difference = max((unbroken[name] - elastic[name]).abs().max() for name in unbroken)
    if difference > 1e-9:
        sys.exit(f"The final weights differ by {difference:.1e}")
    print(f"The final weights are the same within rounding: they differ by at most {difference:.1e}")
    print("A new corpus joins:", flush=True)
    torchrun(2, folder, "elastic", LATER_WEIGHTS, steps=120)


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(*json.loads(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
