"""Keras on several processes, where torch's backend trains with DDP."""

import keras
import numpy as np
import pytest
from trainer_data import rank_and_size, steps_of, streamed

import feedline as fl
from feedline.integrations.keras import Checkpoint, dataset

# Each has six batches of two rows in an epoch.
KINDS = {
    "indexable": lambda: fl.Dataset.range(12).shuffle(seed=0),
    "streamed": lambda: streamed(12).shuffle(5, seed=0),
    "laned": lambda: fl.Dataset.from_lanes(lambda lane: lane.share(fl.Dataset.range(12)).shuffle(3, seed=0), 2),
}


def pairs(rows):
    return rows.batch(2).map(lambda x: (x[:, None].astype(np.float32),) * 2).prefetch()


def new_model(seen, stop_at=None):
    class Noting(keras.Sequential):
        def train_step(self, data):
            seen["train"].append([int(row) for row in data[0]])
            self.stop_training = len(seen["train"]) == stop_at
            return super().train_step(data)

        def test_step(self, data):
            seen["val"] += [int(row) for row in data[0]]
            return super().test_step(data)

    model = Noting([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.Adam(), "mse")
    return model


def fit(kind, folder, stop_at=None, distributed=False):
    keras.distribution.set_distribution(keras.distribution.DataParallel() if distributed else None)
    try:
        seen, train, val = {"train": [], "val": []}, dataset(pairs(KINDS[kind]())), dataset(pairs(streamed(5)))
        model = new_model(seen, stop_at)
        history = model.fit(train, epochs=3, validation_data=val, callbacks=[Checkpoint(train, folder)], verbose=0)
        seen["loss"] = history.history["val_loss"][-1]
    finally:
        keras.distribution.set_distribution(None)
    return seen | {"weights": [weight.item() for weight in model.get_weights()]}


def batches_of(results):
    """In the order in which they were dealt out."""
    return [batch for step in zip(*(result["train"] for result in results), strict=True) for batch in step]


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_goes_on_as_the_unbroken_one(ranks, tmp_path, kind):
    batches = [batch.tolist() for epoch in range(3) for batch in KINDS[kind]().with_epoch(epoch).batch(2)]
    unbroken = ranks[2](fit, kind, tmp_path)
    assert batches_of(unbroken) == batches
    # The second rank's last batch is a stand-in, which the loss leaves out.
    assert [result["val"] for result in unbroken] == [[0, 1, 4] * 3, [2, 3, 4] * 3]
    slope, bias = unbroken[0]["weights"]
    assert unbroken[1]["loss"] == pytest.approx(np.mean([(slope * x + bias - x) ** 2 for x in range(5)]), rel=1e-5)
    for before, after, stop_at in [(2, 2, 2), (2, 2, 3), (2, 1, 4), (1, 2, 2)]:
        folder = tmp_path / f"{before}-{after}-{stop_at}"
        stopped, resumed = ranks[before](fit, kind, folder, stop_at), ranks[after](fit, kind, folder)
        assert batches_of(stopped) + batches_of(resumed) == batches
        if before == after:
            assert resumed[0]["weights"] == unbroken[0]["weights"]


def test_a_distribution_shards_alike(ranks, tmp_path):
    plain, distributed = (ranks[2](fit, "streamed", tmp_path / str(on), distributed=on) for on in (False, True))
    assert steps_of(distributed) == steps_of(plain)


def fit_on_own_shards():
    (rank, size), seen = rank_and_size(), {"train": []}
    own = pairs(streamed(9).shard(size, rank))
    with pytest.raises(fl.InvalidArgumentError, match="unequally many batches"):
        new_model(seen).fit(dataset(own), verbose=0)
    new_model(seen).fit(dataset(own, 2), verbose=0)
    return seen


def test_a_sharded_dataset_is_left_alone_and_needs_steps(ranks):
    assert steps_of(ranks[2](fit_on_own_shards)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
