"""`DataModule` under Lightning's own `Trainer`."""

import logging
import warnings

import lightning
import pytest
import torch
from trainer_data import BATCH, ELASTIC, dataset, expected_steps, rank_and_size, steps_of, validation, validation_rows

import feedline as fl
from feedline.integrations.lightning import DataModule


class Model(lightning.LightningModule):
    def __init__(self, folder, peeks):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(self.layer.weight)
        self.folder, self.peeks = folder, peeks
        self.seen = {"train": [], "val": [], "stepped": []}

    def training_step(self, batch, number):
        self.seen["train"].append(batch.tolist())
        if self.peeks:
            list(self.trainer.train_dataloader)
        return self.layer(batch[:, None].float()).mean()

    def on_before_optimizer_step(self, optimizer):
        self.seen["stepped"].append(len(self.seen["train"]))

    def on_validation_start(self):
        self.seen["val"].append([])

    def validation_step(self, batch, number):
        self.seen["val"][-1] += batch.tolist()

    def on_test_start(self):
        self.on_validation_start()

    def test_step(self, batch, number):
        self.validation_step(batch, number)

    def configure_optimizers(self):
        # This makes Lightning start on the loader before it has restored its loops.
        assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)


class Saving(lightning.Callback):
    """Names each checkpoint for its hook, and for the batches that this run has trained on."""

    def save(self, trainer, model, hook):
        if model.folder:
            trainer.save_checkpoint(model.folder / f"{hook}-{len(model.seen['train'])}.ckpt")

    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")


def new_trainer(**options):
    logging.getLogger("lightning").setLevel(logging.ERROR)
    size = rank_and_size()[1]
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    options = {"max_epochs": 3, "num_sanity_val_steps": 0, "callbacks": [Saving()]} | quiet | options
    return lightning.Trainer(accelerator="cpu", devices=size, strategy="ddp" if size > 1 else "auto", **options)


def fit(kind, folder=None, resume=None, val=None, batch=BATCH, peeks=False, **options):
    batch_size = None if kind == "batched" else batch // rank_and_size()[1]
    data = DataModule(dataset(kind), val and validation(val), batch_size=batch_size)
    model, trainer = Model(folder, peeks), new_trainer(**options)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer.fit(model, data, ckpt_path=resume)
    if folder:
        trainer.save_checkpoint(folder / "end.ckpt")
    return model.seen | {"weight": model.layer.weight.item(), "warned": [str(one.message) for one in warned]}


def failure_of_fit(*args, **options):
    with pytest.raises(fl.Error) as caught:
        fit(*args, **options)
    return str(caught.value)


def run_test(kind):
    model = Model(None, False)
    new_trainer().test(model, DataModule(dataset("indexable"), test=validation(kind), batch_size=4), verbose=False)
    return model.seen


def validations(results):
    return steps_of(results, "val")


@pytest.mark.parametrize("kind", ELASTIC)
@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 1), (1, 2)])
def test_a_resumed_run_goes_on_as_the_unbroken_one(ranks, tmp_path, kind, before, after):
    steps, unbroken = expected_steps(kind, 3), ranks[before](fit, kind, tmp_path, val=kind)
    assert steps_of(unbroken) == steps
    assert validations(unbroken) == [validation_rows(kind)] * 3
    for hook, done in [("batch", 2), ("batch", 5), ("validation", 5), ("epoch", 5), ("batch", 9)]:
        resumed = ranks[after](fit, kind, resume=tmp_path / f"{hook}-{done}.ckpt", val=kind)
        assert steps_of(resumed) == steps[done:], (hook, done)
        assert validations(resumed) == [validation_rows(kind)] * (3 - done // 5), (hook, done)
        assert resumed[0]["weight"] == pytest.approx(unbroken[0]["weight"])


@pytest.mark.parametrize("kind", ELASTIC)
@pytest.mark.parametrize("limits", [{}, {"max_steps": 100}])
def test_gradients_accumulate_over_the_same_batches(ranks, tmp_path, kind, limits):
    unbroken = ranks[2](fit, kind, tmp_path, accumulate_grad_batches=2, **limits)
    assert unbroken[0]["stepped"] == [2, 4, 5, 7, 9, 10, 12, 14, 15]
    for hook, done, size in [("batch", 2, 2), ("batch", 5, 2), ("epoch", 5, 2), ("batch", 7, 1)]:
        resumed = ranks[size](fit, kind, resume=tmp_path / f"{hook}-{done}.ckpt", accumulate_grad_batches=2, **limits)
        assert steps_of(resumed) == expected_steps(kind, 3)[done:], (hook, done)
        assert [done + count for count in resumed[0]["stepped"]] == [n for n in unbroken[0]["stepped"] if n > done]
        assert resumed[0]["weight"] == pytest.approx(unbroken[0]["weight"])


@pytest.mark.parametrize("kind", ["indexable", "streamed"])
@pytest.mark.parametrize("batch", [2, 6, 16])
def test_another_global_batch_loses_no_row_and_no_validation(ranks, tmp_path, kind, batch):
    before = steps_of(ranks[1](fit, kind, tmp_path, max_epochs=1))[:3]
    resumed = ranks[2](fit, kind, resume=tmp_path / "batch-3.ckpt", val="indexable", batch=batch, max_epochs=2)
    assert sorted(row for step in before + steps_of(resumed) for row in step) == sorted([*range(36)] * 2)
    assert len(validations(resumed)) == 2


def test_a_rest_too_small_for_the_new_ranks_ends_its_epoch(ranks, tmp_path):
    ranks[1](fit, "odd", tmp_path, max_epochs=1)
    resumed = ranks[2](fit, "odd", resume=tmp_path / "batch-4.ckpt", max_epochs=2)
    assert steps_of(resumed) == expected_steps("odd", 2)[5:9]


@pytest.mark.parametrize("kind", ["indexable", "streamed"])
@pytest.mark.parametrize("limits", [{}, {"max_steps": 100}])
def test_an_epoch_that_max_steps_cut_short_is_finished(ranks, tmp_path, kind, limits):
    """Lightning counts that epoch as done."""
    ranks[2](fit, kind, tmp_path, max_steps=3)
    for name in ("epoch-3", "end"):
        resumed = ranks[2](fit, kind, resume=tmp_path / f"{name}.ckpt", val="indexable", **limits)
        assert steps_of(resumed) == expected_steps(kind, 2)[3:]
        assert len(validations(resumed)) == 2


@pytest.mark.parametrize("kind", ["indexable", "endless"])
def test_limit_train_batches_ends_an_epoch(ranks, tmp_path, kind):
    steps = expected_steps(kind, 3, limit=3)
    assert steps_of(ranks[2](fit, kind, tmp_path, limit_train_batches=3)) == steps
    for name, done in [("batch", 2), ("batch", 3), ("epoch", 3)]:
        resumed = ranks[2](fit, kind, resume=tmp_path / f"{name}-{done}.ckpt", limit_train_batches=3)
        assert steps_of(resumed) == steps[done:]


def test_an_endless_stream_resumes_after_a_validation(ranks, tmp_path):
    options = {"val": "streamed", "val_check_interval": 4, "max_steps": 12, "num_sanity_val_steps": 2}
    ranks[2](fit, "endless", tmp_path, **options)
    resumed = ranks[1](fit, "endless", resume=tmp_path / "validation-4.ckpt", **options)
    assert steps_of(resumed) == expected_steps("endless", 1, limit=12)[4:]


@pytest.mark.parametrize("kind", ["sharded", "batched", "lanes that end"])
def test_other_kinds_of_dataset(ranks, tmp_path, kind):
    assert steps_of(ranks[2](fit, kind, tmp_path)) == expected_steps(kind, 3)
    assert steps_of(ranks[2](fit, kind, resume=tmp_path / "batch-4.ckpt")) == expected_steps(kind, 3)[4:]


def test_ranks_with_unequal_shares_end_together_and_resume_only_as_they_were(ranks, tmp_path):
    unbroken = ranks[2](fit, "sharded unevenly", tmp_path)
    assert len(steps_of(unbroken)) == 9
    assert any("Rank 0 has run out of data" in message for message in unbroken[1]["warned"])
    assert steps_of(ranks[2](fit, "sharded unevenly", resume=tmp_path / "batch-1.ckpt")) == steps_of(unbroken)[1:]
    assert "2 ranks" in ranks[1](failure_of_fit, "sharded unevenly", resume=tmp_path / "batch-1.ckpt")[0]
    between_epochs = ranks[1](fit, "sharded unevenly", resume=tmp_path / "epoch-3.ckpt")
    assert steps_of(between_epochs) == expected_steps("sharded unevenly", 3)[5:]


def test_an_unseeded_order_is_kept_by_one_rank_and_refused_by_two(ranks, tmp_path):
    steps = steps_of(ranks[1](fit, "unseeded", tmp_path))
    assert steps[:5] != steps[5:10]
    for name, done in [("batch", 2), ("epoch", 5)]:
        assert steps_of(ranks[1](fit, "unseeded", resume=tmp_path / f"{name}-{done}.ckpt")) == steps[done:]
    assert "without a seed" in ranks[2](failure_of_fit, "unseeded")[0]


@pytest.mark.parametrize("kind", ["indexable", "streamed"])
def test_peeking_and_reloading_move_nothing(ranks, tmp_path, kind):
    options = {"peeks": True, "reload_dataloaders_every_n_epochs": 1}
    assert steps_of(ranks[2](fit, kind, tmp_path, **options)) == expected_steps(kind, 3)
    assert steps_of(ranks[2](fit, kind, resume=tmp_path / "batch-7.ckpt", **options)) == expected_steps(kind, 3)[7:]


def test_another_pipeline_is_refused(ranks, tmp_path):
    ranks[1](fit, "indexable", tmp_path, max_steps=2)
    assert "pipeline" in ranks[1](failure_of_fit, "streamed", resume=tmp_path / "batch-2.ckpt")[0]


@pytest.mark.parametrize("kind", ELASTIC)
def test_testing_sees_each_row_once(ranks, kind):
    assert validations(ranks[2](run_test, kind)) == [validation_rows(kind)]


def fit_on_a_bare_loader():
    with pytest.raises(fl.FailedPreconditionError, match="datamodule=data"):
        new_trainer().fit(Model(None, False), DataModule(dataset("indexable"), batch_size=4).train_dataloader())


def test_a_loader_passed_without_its_module_is_refused(ranks):
    ranks[2](fit_on_a_bare_loader)


def test_collate_fn_and_bad_arguments():
    data = DataModule(fl.Dataset.range(3), batch_size=2, collate_fn=lambda rows: [type(rows), *rows])
    assert list(data.train_dataloader()) == [[list, 0, 1], [list, 2]]
    with pytest.raises(fl.InvalidArgumentError, match="val must be a feedline Dataset, not a list"):
        DataModule(fl.Dataset.range(3), [1, 2])
    with pytest.raises(fl.InvalidArgumentError, match="batch_size"):
        DataModule(fl.Dataset.range(3), batch_size=0)
