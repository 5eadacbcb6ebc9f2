"""`prepare` in a loop written as Accelerate's manual writes it."""

import warnings

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from trainer_data import BATCH, ELASTIC, dataset, expected_steps, rank_and_size, steps_of, validation, validation_rows

import feedline as fl
from feedline.integrations.accelerate import prepare


def train(kind, folder=None, resume=None, val=None, accumulation=1, own_epoch=None, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    batch_size = None if kind == "batched" else BATCH // accelerator.num_processes
    loader = accelerator.prepare(prepare(accelerator, dataset(kind), batch_size, **options))
    validating = prepare(accelerator, validation(val), 4) if val else ()
    if resume:
        accelerator.load_state(resume)
    seen = {"train": [], "val": [], "stepped": []}
    for epoch in range(loader.epoch if own_epoch is None else own_epoch, 3):
        if own_epoch is not None:
            loader.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch[:, None].float()).mean())
                optimizer.step()
                optimizer.zero_grad()
            seen["train"].append(batch.tolist())
            if accelerator.sync_gradients:
                seen["stepped"].append(len(seen["train"]))
                if folder:
                    accelerator.save_state(folder / str(len(seen["train"])))
        seen["val"].append(
            sorted(row for batch in validating for row in accelerator.gather_for_metrics(batch).tolist())
        )
    return seen | {"weight": accelerator.unwrap_model(model).weight.item()}


@pytest.mark.parametrize("kind", ELASTIC)
@pytest.mark.parametrize(("before", "after", "accumulation"), [(2, 2, 1), (2, 2, 2), (2, 1, 2), (1, 2, 2)])
def test_a_resumed_run_goes_on_as_the_unbroken_one(ranks, tmp_path, kind, before, after, accumulation):
    options = {"val": kind, "accumulation": accumulation}
    steps, unbroken = expected_steps(kind, 3), ranks[before](train, kind, tmp_path, **options)
    assert steps_of(unbroken) == steps
    assert unbroken[0]["stepped"] == ([2, 4, 5, 7, 9, 10, 12, 14, 15] if accumulation == 2 else [*range(1, 16)])
    assert unbroken[-1]["val"] == [validation_rows(kind)] * 3
    for done in (2, 5, 9):
        resumed = ranks[after](train, kind, resume=tmp_path / str(done), **options)
        assert steps_of(resumed) == steps[done:]
        assert resumed[0]["val"] == [validation_rows(kind)] * (3 - done // 5)
        assert resumed[0]["weight"] == pytest.approx(unbroken[0]["weight"])


@pytest.mark.parametrize("kind", ["sharded", "batched", "lanes that end"])
def test_a_loop_that_counts_epochs_itself(ranks, tmp_path, kind):
    assert steps_of(ranks[2](train, kind, tmp_path, own_epoch=0)) == expected_steps(kind, 3)
    for done, epoch in [(4, 0), (5, 0), (5, 1)]:
        resumed = ranks[2](train, kind, resume=tmp_path / str(done), own_epoch=epoch)
        assert steps_of(resumed) == expected_steps(kind, 3)[done:]


def test_a_rank_that_has_run_out_gets_stand_ins_also_after_a_resume(ranks, tmp_path):
    unbroken = ranks[2](train, "sharded unevenly", tmp_path)
    assert [len(result["train"]) for result in unbroken] == [18, 18]
    assert unbroken[0]["train"][3:6] == unbroken[1]["train"][3:6]
    for done in (3, 4):
        assert steps_of(ranks[2](train, "sharded unevenly", resume=tmp_path / str(done))) == steps_of(unbroken)[done:]


def test_drop_remainder_repeats_nothing(ranks):
    steps = expected_steps("odd", 3)
    assert steps_of(ranks[2](train, "odd", drop_remainder=True)) == [step for step in steps if len(step) == BATCH]
    assert steps_of(ranks[2](train, "odd"))[4] == steps[4] * 2


def gather_in_every_way(kind):
    accelerator, found = Accelerator(cpu=True), {"names": [], "nested": [], "repeated": 0, "scalars": 0, "torch's": []}
    for batch in prepare(accelerator, validation(kind), 4):
        found["names"] += accelerator.gather_for_metrics([str(row) for row in batch.tolist()])
        found["nested"] += accelerator.gather_for_metrics(({"rows": batch[:, None]},))[0]["rows"][:, 0].tolist()
        found["repeated"] += len(accelerator.gather_for_metrics(batch.sum().repeat(4)))
        found["scalars"] += int(accelerator.gather_for_metrics(batch.sum()).sum())
    for batch in accelerator.prepare(torch.utils.data.DataLoader(range(9), 4)):
        found["torch's"] += accelerator.gather_for_metrics(batch).tolist()
    return found


@pytest.mark.parametrize("kind", ELASTIC)
def test_metrics_count_each_row_once(ranks, kind):
    rows = validation_rows(kind)
    for found in ranks[2](gather_in_every_way, kind):
        assert sorted(map(int, found["names"])) == sorted(found["nested"]) == rows
        assert (found["repeated"], found["scalars"], found["torch's"]) == (len(rows), sum(rows), [*range(9)])


def shard_wrongly():
    accelerator, (rank, size), rows = Accelerator(cpu=True), rank_and_size(), fl.Dataset.range(8)
    for wrong, message in [
        (rows.shard(4, rank), rf"shard\(4, {rank}\), but this is rank {rank} of 2"),
        (rows.shard(size, 1 - rank), "Leave shard out"),
        (rows.shard(size, rank).shard(size, rank), "sharded twice"),
        (rows.shard(size, rank).concatenate(rows), "Only some inputs of concatenate"),
    ]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            prepare(accelerator, wrong, 2)
    return [batch.tolist() for batch in prepare(accelerator, rows.shard(1, 0), 4)]


def test_a_shard_that_does_not_match_is_refused(ranks):
    assert ranks[2](shard_wrongly) == [[[0, 2, 4, 6]], [[1, 3, 5, 7]]]


def use_alone():
    accelerator, rows = Accelerator(cpu=True), dataset("indexable")
    loader = prepare(accelerator, rows.with_epoch(3), 8)
    firsts = [next(iter(loader)).tolist() for _ in range(2)]
    assert firsts == [next(iter(rows.with_epoch(epoch).batch(8))).tolist() for epoch in (3, 4)]
    assert len(loader) == 5
    assert not accelerator.gradient_state.in_dataloader
    with pytest.raises(AttributeError, match="Leave skip_first_batches out"):
        skip_first_batches(loader, 2)
    with pytest.raises(fl.InvalidArgumentError, match="takes an Accelerator first"):
        prepare(rows, accelerator)
    with pytest.raises(fl.InvalidArgumentError, match="must be a feedline Dataset"):
        prepare(accelerator, [1, 2], 2)
    columns = fl.Dataset.from_tensor_slices({"x": [1.5, 2.5], "name": ["a", "b"]})
    with warnings.catch_warnings(action="error"):
        for batch in prepare(accelerator, columns, 2):
            batch["x"] += 1
            assert (batch["x"].tolist(), list(batch["name"])) == ([2.5, 3.5], ["a", "b"])
    assert [row["x"] for row in columns] == [1.5, 2.5]


def test_epochs_tensors_and_bad_calls(ranks):
    ranks[1](use_alone)
