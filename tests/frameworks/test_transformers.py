"""`Trainer`, on a model that notes what it is given."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from trainer_data import BATCH, ELASTIC, dataset, expected_steps, rank_and_size, steps_of, validation, validation_rows

import feedline as fl
from feedline.integrations.transformers import Trainer


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = {"train": [], "draws": [], "val": []}

    def forward(self, row, labels, noise=0.0):
        if self.training:
            self.seen["train"].append(row.tolist())
            self.seen["draws"].append((noise, torch.rand(()).item()))
        return {"loss": (row * (self.weight + 1)).mean(), "logits": row[:, None].float()}


def examples(rows):
    return rows.map(lambda row: {"row": row, "labels": row, "unused": np.zeros_like(row)})


def new_trainer(folder, train=None, val=None, batch=BATCH, batched=False, callbacks=None, **options):
    def noisy_collator(rows):
        # A resume from an epoch's last step leaves out that epoch's evaluation, and would so leave out its draws.
        return transformers.default_data_collator(rows) | {"noise": torch.rand(()).item() if model.training else 0.0}

    def metrics(found):
        model.seen["val"].append(sorted(found.label_ids.tolist()))
        model.train()
        return {}

    model = Model()
    defaults = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "optim": "sgd", "max_grad_norm": 0}
    defaults |= {"save_steps": 1, "eval_strategy": "epoch" if val else "no", "logging_strategy": "no"}
    args = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        per_device_train_batch_size=batch // rank_and_size()[1],
        per_device_eval_batch_size=4,
        **defaults | options,
    )
    return Trainer(
        model, args, noisy_collator, train, val, compute_metrics=metrics, callbacks=callbacks, batched=batched
    )


def train(kind, folder, resume=None, val=None, **options):
    options = {"max_steps": 9 if options.get("gradient_accumulation_steps") == 2 else 15} | options
    if resume:
        options["save_strategy"] = "no"
    data = examples(dataset(kind)), val and examples(validation(val))
    trainer = new_trainer(folder, *data, batched=kind == "batched", **options)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return trainer.model.seen | {"weight": trainer.model.weight.item(), "warned": [str(w.message) for w in warned]}


@pytest.mark.parametrize("kind", ELASTIC)
@pytest.mark.parametrize(("before", "after", "accumulation"), [(2, 2, 1), (2, 2, 2), (2, 1, 2), (1, 2, 2)])
def test_a_resumed_run_goes_on_as_the_unbroken_one(ranks, tmp_path, kind, before, after, accumulation):
    options = {"val": kind, "gradient_accumulation_steps": accumulation}
    steps, unbroken = expected_steps(kind, 3), ranks[before](train, kind, tmp_path, **options)
    assert steps_of(unbroken) == steps
    assert unbroken[-1]["val"] == [validation_rows(kind)] * 3
    for step, done in [(1, 2), (3, 5), (5, 9)] if accumulation == 2 else [(2, 2), (5, 5), (9, 9)]:
        resumed = ranks[after](train, kind, tmp_path, step, **options)
        assert steps_of(resumed) == steps[done:]
        assert resumed[0]["val"] == [validation_rows(kind)] * (3 - done // 5)
        assert resumed[0]["weight"] == pytest.approx(unbroken[0]["weight"])
        if before == after:
            assert resumed[-1]["draws"] == unbroken[-1]["draws"][done:]


@pytest.mark.parametrize("kind", ["sharded", "batched", "lanes that end"])
def test_other_kinds_of_dataset_counted_in_epochs(ranks, tmp_path, kind):
    options = {"max_steps": -1, "num_train_epochs": 3}
    assert steps_of(ranks[2](train, kind, tmp_path, **options)) == expected_steps(kind, 3)
    assert steps_of(ranks[2](train, kind, tmp_path, 4, **options)) == expected_steps(kind, 3)[4:]


def test_accumulation_may_make_up_for_fewer_ranks(ranks, tmp_path):
    ranks[2](train, "endless", tmp_path, max_steps=3)
    resumed = ranks[1](train, "endless", tmp_path, 3, batch=4, gradient_accumulation_steps=2, max_steps=8)
    halves = resumed[0]["train"]
    assert [sorted(halves[at] + halves[at + 1]) for at in range(0, 10, 2)] == expected_steps("endless", 1, 8)[3:]
    assert not any("A step had" in message for message in resumed[0]["warned"])


def test_another_global_batch_loses_no_row_and_warns(ranks, tmp_path):
    before = steps_of(ranks[2](train, "indexable", tmp_path, max_steps=2))
    resumed = ranks[1](train, "indexable", tmp_path, 2, batch=3, max_steps=-1, num_train_epochs=2)
    assert sorted(row for step in before + steps_of(resumed) for row in step) == sorted([*range(36)] * 2)
    assert any("A step had 8 rows, and now has 3" in message for message in resumed[0]["warned"])


class StopBetweenBatches(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 1


def stop_within_a_step(folder):
    options = {"gradient_accumulation_steps": 2, "save_strategy": "epoch", "callbacks": [StopBetweenBatches()]}
    new_trainer(folder, examples(dataset("indexable")), **options).train()


def test_batches_fetched_for_a_step_that_never_came_are_given_again(ranks, tmp_path):
    ranks[2](stop_within_a_step, tmp_path)
    resumed = ranks[2](train, "indexable", tmp_path, 1, gradient_accumulation_steps=2)
    assert steps_of(resumed) == expected_steps("indexable", 3)[2:]


def predict(kind, folder, batched):
    rows = examples(validation(kind))
    found = new_trainer(folder, batched=batched).predict(rows.batch(4) if batched else rows)
    return found.predictions[:, 0].tolist(), found.metrics["test_loss"]


@pytest.mark.parametrize("kind", ["indexable", "streamed"])
@pytest.mark.parametrize("batched", [False, True])
def test_predictions_are_in_order_and_the_loss_weighs_rows_alike(ranks, tmp_path, kind, batched):
    rows = validation_rows(kind)
    assert ranks[2](predict, kind, tmp_path, batched) == [(rows, pytest.approx(np.mean(rows)))] * 2


def use_with_a_list(folder):
    trainer = new_trainer(folder, [{"row": row, "labels": row} for row in range(16)], num_train_epochs=1)
    trainer.train()
    assert sorted(row for batch in trainer.model.seen["train"] for row in batch) == [*range(16)]
    checkpoint, rows = str(folder / "checkpoint-1"), examples(dataset("indexable"))
    with pytest.raises(fl.CheckpointError, match="ignore_data_skip=True"):
        new_trainer(folder, rows).train(checkpoint)
    trainer = new_trainer(folder, rows, ignore_data_skip=True, dataloader_drop_last=True, num_train_epochs=1)
    trainer.train(checkpoint)
    assert steps_of([trainer.model.seen]) == expected_steps("indexable", 1)[:3]


def test_other_datasets_still_work_and_their_checkpoints_have_no_place(ranks, tmp_path):
    ranks[1](use_with_a_list, tmp_path)
