"""A state holds its stages as data, and a refused restore says in one sentence what differs."""

import json
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

D = fl.Dataset
GOLDEN = Path(__file__).resolve().parents[2] / "golden" / "v1"
ADVICE = "; build the pipeline as it was, on the same data, or start without this checkpoint."


def refusal(state, ds):
    with pytest.raises(fl.CheckpointError) as caught:
        iter(ds).load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
    return str(caught.value).removesuffix(ADVICE)


def test_stages_settings_and_the_position_are_data():
    it = iter(D.range(50).shuffle(5).repeat().prefetch().batch(4, drop_remainder=True))
    next(it), next(it)
    state = it.state_dict()
    assert (state["version"], state["cursor"][0]) == (2, 2)
    assert state["pipeline"] == [
        ["range", ["start", 0], ["stop", 50], ["step", 1]],
        ["shuffle", ["buffer_size", 5], ["seed", None]],
        ["repeat", ["count", None]],
        ["batch", ["batch_size", 4], ["drop_remainder", True]],
    ]
    resumed = iter(D.range(50).shuffle(5).repeat().batch(4, drop_remainder=True))
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.batch(2).batch(4), "batch number 2 has batch_size=3 in the checkpoint and batch_size=4 here"),
        (lambda ds: ds.batch(2), "After batch, the checkpoint has batch where this pipeline has no stage"),
        (
            lambda ds: ds.take(2).batch(2).batch(3),
            "After range, the checkpoint has no stage where this pipeline has take",
        ),
    ],
)
def test_a_refusal_names_the_stage_and_the_setting(build, message):
    assert refusal(iter(D.range(9).batch(2).batch(3)).state_dict(), build(D.range(9))) == message


def test_settings_that_are_too_many_or_too_long_to_keep_are_still_compared():
    def parsed(last):
        features = {f"feature_{n}": fl.FixedLenFeature((), np.int64) for n in range(500)}
        return D.from_sequence([b""]).parse_example(features | {"last": fl.FixedLenFeature((), last)})

    def bucketed(last):
        return D.range(3).bucket_by_sequence_length(int, [*range(500), last], [1] * 502)

    state = iter(parsed(np.int64)).state_dict()
    assert len(json.dumps(state)) < 1000
    assert refusal(state, parsed(np.float32)).startswith("parse_example has other settings=")
    assert "bucket_boundaries=" in refusal(iter(bucketed(600)).state_dict(), bucketed(601))


def test_a_seed_beyond_what_json_keeps_is_text():
    assert iter(D.range(3).shuffle(2, 2**63)).state_dict()["pipeline"][1][-1] == ["seed", str(2**63)]


@pytest.mark.parametrize(("changed", "named"), [(0, "00.txt (2 bytes) in"), (39, "40 files of 80 bytes in")])
def test_a_changed_file_is_noticed_anywhere_in_a_long_list(tmp_path, changed, named):
    paths = [tmp_path / f"{n:02}.txt" for n in range(40)]
    for path in paths:
        path.write_text("x\n")
    state = iter(fl.TextLineDataset(paths)).state_dict()
    paths[changed].write_text("longer\n")
    assert refusal(state, fl.TextLineDataset(paths)).startswith(f"list_files has {named}")


def test_a_version_1_state_is_refused_in_the_same_words(monkeypatch):
    monkeypatch.chdir(GOLDEN)
    states = json.loads(Path("states.json").read_text()) | json.loads(Path("states-2.json").read_text())
    assert refusal(states["range"], D.range(3, 41, 2)) == "range has stop=40 in the checkpoint and stop=41 here"
    assert refusal(states["compressed text"], fl.TextLineDataset("data/b.txt")).endswith("and b.txt (12 bytes) here")
    paths = sorted(Path("data").glob("*.txt")) * 8
    assert "other names or sizes" in refusal(
        states["many files"], fl.TextLineDataset(paths[:-3] + paths[:-4:-1]).skip(20)
    )


def test_a_version_1_state_lets_a_repeat_count_grow():
    state = json.loads((GOLDEN / "states.json").read_text())["from_tensors"]
    it = iter(D.from_tensors(np.arange(2)).repeat(12))
    it.load_state_dict(state)
    assert len(list(it)) == 7
    assert "count=9" in refusal(state, D.from_tensors(np.arange(2)).repeat(8))


def test_arrays_are_compared_by_shape():
    state = iter(D.from_tensor_slices(np.zeros((20, 3)))).state_dict()
    assert "shapes=(20, 3) in the checkpoint and shapes=(20, 4)" in refusal(
        state, D.from_tensor_slices(np.zeros((20, 4)))
    )
