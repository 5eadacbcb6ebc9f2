"""Keras in one process, on torch's backend. test_jax.py runs this file again on JAX's."""

import runpy
from contextlib import suppress
from pathlib import Path

import keras
import numpy as np
import pytest

import feedline as fl
from feedline.integrations.keras import Checkpoint, dataset

D, EPOCHS = fl.Dataset, 3
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Log(keras.layers.Layer):
    """Keeps the rows that it was trained on among its weights."""

    def build(self, shape):
        self.rows = self.add_weight((100,), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.rows.assign(keras.ops.concatenate([self.rows, x[:, 0]])[-100:])
        return x


class Stop(keras.callbacks.Callback):
    def __init__(self, step, crash):
        super().__init__()
        self.step, self.crash = step, crash

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.step:
            self.model.stop_training = True
            if self.crash:
                raise KeyboardInterrupt


class Trainee:
    """One compiled model, which `fresh` puts back as it began, since compiling takes the most time."""

    def __init__(self, **options):
        layers = [keras.Input((1,)), Log(), keras.layers.Dropout(0.3, seed=0), keras.layers.Dense(1)]
        self.model = keras.Sequential(layers)
        self.model.compile(keras.optimizers.Adam(), "mse", metrics=[keras.metrics.MeanAbsoluteError()], **options)
        self.model.optimizer.build(self.model.trainable_variables)
        self.first = self.values()

    def variables(self):
        return self.model.variables + self.model.optimizer.variables

    def values(self):
        return [variable.numpy().copy() for variable in self.variables()]

    def fit(self, data, epochs=EPOCHS, **options):
        for variable, value in zip(self.variables(), self.first, strict=True):
            variable.assign(value.copy())
        self.history = self.model.fit(data, epochs=epochs, verbose=0, **options).history
        return [int(x) for x in self.model.layers[0].rows.numpy() if x]


@pytest.fixture(scope="module")
def trainee():
    return Trainee()


def pairs(ds):
    return ds.batch(2).map(lambda x: (x[:, None].astype(np.float32),) * 2).prefetch()


def rows_of(ds, epochs=range(EPOCHS)):
    return [int(x) for epoch in epochs for batch, _ in ds.with_epoch(epoch) for x in batch[:, 0]]


def lane(lane):
    return lane.share(D.range(1, 10)).shuffle(3, seed=0)


# Epochs have 5 batches, the last of them short.
KINDS = {
    "indexable": pairs(D.range(1, 10).shuffle(seed=0)),
    "streamed": pairs(D.from_generator(range, args=(1, 10)).shuffle(4, seed=0)),
    "laned": pairs(D.from_lanes(lane, 2)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_unbroken_one(trainee, tmp_path, kind):
    def fit(folder, save_freq, *callbacks):
        train = dataset(KINDS[kind])
        saving = Checkpoint(train, folder, save_freq=save_freq)
        return trainee.fit(train, callbacks=[saving, *callbacks], validation_data=dataset(KINDS[kind]))

    assert trainee.fit(dataset(KINDS[kind]), validation_data=dataset(KINDS[kind])) == rows_of(KINDS[kind])
    weights, history = trainee.values(), trainee.history
    for step, crash in [(7, True), (7, False), (5, True), (10, False)]:
        folder = tmp_path / f"{step}-{crash}"
        with suppress(KeyboardInterrupt):
            fit(folder, step if crash else "epoch", Stop(step, crash))
        assert {path.name for path in folder.iterdir()} == {f"feedline-{step}.json", f"feedline-{step}.weights.h5"}
        assert fit(folder, "epoch") == rows_of(KINDS[kind])
        fl.testing.assert_same(trainee.values(), weights)
        assert trainee.history["val_loss"] == history["val_loss"][step // 5 :]


@pytest.mark.parametrize("kind", ["indexable", "streamed"])
def test_several_steps_at_once_resume_too(tmp_path, kind):
    trainee, train = Trainee(steps_per_execution=2), dataset(KINDS[kind])
    for step in (5, 7):
        with pytest.raises(KeyboardInterrupt):
            trainee.fit(train, callbacks=[Checkpoint(train, tmp_path, save_freq=1), Stop(step, crash=True)])
    assert trainee.fit(train, callbacks=[Checkpoint(train, tmp_path)]) == rows_of(KINDS[kind])


@pytest.mark.parametrize("step", [4, 6])
def test_steps_cut_each_epoch_of_an_endless_dataset(trainee, tmp_path, step):
    endless = pairs(D.range(1, 10).shuffle(seed=0).repeat())
    train = dataset(endless, 3)
    trainee.fit(train, callbacks=[Checkpoint(train, tmp_path), Stop(step, crash=False)])
    assert trainee.fit(train, callbacks=[Checkpoint(train, tmp_path)]) == rows_of(endless.take(3))


def test_an_unseeded_order_goes_on_as_it_would_have(trainee, tmp_path):
    first, second = (dataset(pairs(D.range(1, 10).shuffle())) for _ in range(2))
    unbroken = trainee.fit(first)
    trainee.fit(first, callbacks=[Checkpoint(first, tmp_path), Stop(2, crash=False)])
    assert trainee.fit(second, callbacks=[Checkpoint(second, tmp_path)]) == unbroken


def test_epochs_follow_initial_epoch_and_may_grow(trainee):
    growing = pairs(D.range(1, 20).shuffle(seed=4).take_while(lambda x: x != 1))
    lengths = [len(rows_of(growing, [epoch])) for epoch in (2, 3)]
    assert 0 < lengths[0] < lengths[1] - 4
    assert trainee.fit(dataset(growing), 4, initial_epoch=2) == rows_of(growing, [2, 3])


def test_probing_an_unbuilt_model_consumes_nothing_and_each_call_reads_every_row():
    model, ds = keras.Sequential([Log(), keras.layers.Dense(1)]), KINDS["streamed"]
    model.compile("adam", "mse")
    data, rows = dataset(ds), np.array(rows_of(ds, [0]), np.float32)[:, None]
    model.fit(data, verbose=2)
    assert model.layers[0].rows.numpy()[-10:].tolist() == [0, *rows[:, 0]]
    predicted = model.predict(data, verbose=0)
    np.testing.assert_allclose(predicted, model.predict(rows, verbose=0), rtol=1e-5)
    assert model.evaluate(data, verbose=0) == pytest.approx(((predicted - rows) ** 2).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("ds", "steps", "options", "words"),
    [
        (KINDS["indexable"], None, {"class_weight": {1: 2.0}}, "looks each weight up"),
        (KINDS["indexable"], None, {"steps_per_epoch": 2}, r"dataset\(ds, steps\)"),
        (KINDS["indexable"].repeat(), None, {}, "endless"),
        (KINDS["streamed"], 6, {}, "ended after 5 batches"),
        (KINDS["streamed"].assert_cardinality(4), None, {}, "has more elements"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ds, steps, options, words):
    # TensorFlow wraps the errors of a generator in a type of its own.
    with pytest.raises(Exception, match=words):
        Trainee().fit(dataset(ds, steps), **options)


def test_epochs_that_would_all_be_the_same_part_warn(trainee):
    with pytest.warns(UserWarning, match="the same 2 batches"):
        trainee.fit(dataset(pairs(D.counter(1)), 2))


def test_a_checkpoint_of_another_dataset_is_refused(tmp_path):
    with pytest.raises(fl.InvalidArgumentError, match="same object"):
        Trainee().fit(dataset(KINDS["indexable"]), callbacks=[Checkpoint(dataset(KINDS["indexable"]), tmp_path)])


def test_the_stopped_example_ends_with_the_weights_of_an_unbroken_one(tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples/keras_training.py"))["main"]
    main(tmp_path / "unbroken", None)
    unbroken = capsys.readouterr().out.splitlines()[-1]
    with pytest.raises(SystemExit):
        main(tmp_path / "stopped", 60)
    capsys.readouterr()
    main(tmp_path / "stopped", None)
    first, *_, last = capsys.readouterr().out.splitlines()
    assert (first, last) == ("Epoch 2/3", unbroken)
    assert float(unbroken.split()[-1]) > 0.9
