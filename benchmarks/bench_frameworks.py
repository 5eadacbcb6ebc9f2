"""What an integration costs: the rate of its batches over that of the bare pipeline."""

import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np
from harness import Bound

import feedline as fl

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
BATCH, TURNS = 64, 15


def pictures():
    """Indexable, with a light augmentation."""
    x = np.random.default_rng(0).integers(0, 256, (12_800, 32, 32, 3), np.uint8)

    def augment(row, rng):
        picture = row["x"][:, ::-1] if rng.random() < 0.5 else row["x"]
        return {"x": picture.astype(np.float32) / 255, "labels": row["labels"]}

    rows = fl.Dataset.from_tensor_slices({"x": x, "labels": np.arange(len(x)) % 10})
    return rows.shuffle(seed=0).random_map(augment, seed=0)


def tokens():
    """Lanes of packed text, whose state is large."""
    documents = fl.Dataset.range(100_000).map(lambda n: list(b"%d " % n * (n % 50 + 1)))

    def make_lane(lane):
        packed = lane.share(documents).repeat().shuffle(100, seed=0).pack(512)
        return packed.map(lambda row: {"x": row["tokens"], "labels": row["tokens"]})

    return fl.Dataset.from_lanes(make_lane, 16).take(6400)


def slices():
    """No work but gathering rows, so that the cost for each batch shows."""
    x = np.zeros((128_000, 256), np.float32)
    return fl.Dataset.from_tensor_slices({"x": x, "labels": np.arange(len(x))}).shuffle(seed=0)


def under_lightning(ds):
    import lightning
    import torch

    from feedline.integrations.lightning import DataModule

    class Idle(lightning.LightningModule):
        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

        def on_train_epoch_start(self):
            # Through Lightning's own fetcher, as its loop reads, and without that loop's work for each step.
            self.ratio = over_bare(ds, lambda: self.trainer.fit_loop._data_fetcher)

    model, quiet = Idle(), dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model, DataModule(ds, batch_size=BATCH))
    return model.ratio


def under_transformers(ds):
    import torch
    import transformers

    from feedline.integrations.transformers import Trainer

    class Idle(torch.nn.Module):
        def forward(self, x, labels):
            pass

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, per_device_train_batch_size=BATCH, max_steps=1, use_cpu=True)
        return over_bare(ds, Trainer(Idle(), args, train_dataset=ds).get_train_dataloader)


def under_accelerate(ds):
    from accelerate import Accelerator

    from feedline.integrations.accelerate import prepare

    loader = prepare(Accelerator(cpu=True), ds, BATCH)
    return over_bare(ds, lambda: loader)


def over_bare(ds, loader):
    """By CPU time. The two take turns, an epoch each."""

    def batches_a_second(batches):
        began = time.process_time()
        return sum(1 for _ in batches) / (time.process_time() - began)

    bare = ds.batch(BATCH).with_epoch(0)
    return statistics.median(batches_a_second(loader()) / batches_a_second(bare) for _ in range(TURNS))


def ratio(framework, pipeline):
    return globals()[f"under_{framework}"](globals()[pipeline]())


BENCHMARKS = [
    Bound(f"{framework}_over_bare_{pipeline}", partial(ratio, framework, pipeline), at_least=bar, unit="x")
    for framework in ("lightning", "transformers", "accelerate")
    for pipeline, bar in (("pictures", 0.9), ("tokens", 0.9), ("slices", None))
]
