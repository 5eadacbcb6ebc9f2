"""Pipelines with a planted slow stage. The verdict is checked, and never a time."""

import hashlib
import json
import sys
import threading
import time
from html.parser import HTMLParser
from itertools import groupby

import numpy as np
import pytest

import feedline as fl

D = fl.Dataset
NUMBERS = D.range(100_000)
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
PURE_PYTHON = ("python", "processes") if HAS_GIL else ("native", "threads")


def quick(x):
    return x


def nap(x):
    time.sleep(0.01)
    return x


def short_nap(x):
    time.sleep(0.002)
    return x


def spin(x):
    for _ in range(400_000):
        pass
    return x


def digest(x):
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 20_000)
    return x


def napping():
    while True:
        yield nap(0)


def changes(report):
    return [advice.change for advice in report.advice]


PLANTED = {
    "waiting": (NUMBERS.map(quick).map(nap).map(short_nap).batch(2), "map(nap)", "waiting", "threads"),
    "too few threads": (NUMBERS.map(nap, 2).batch(4), "map(nap)", "waiting", "threads"),
    "python": (NUMBERS.map(spin).map(quick).batch(2), "map(spin)", *PURE_PYTHON),
    "native": (NUMBERS.map(digest).batch(2), "map(digest)", "native", "threads"),
    "behind prefetch": (NUMBERS.map(nap).batch(2).prefetch().map(quick).prefetch(), "map(nap)", "waiting", "threads"),
    "after prefetch": (NUMBERS.map(short_nap).prefetch().map(nap).batch(2), "map(nap)", "waiting", "threads"),
    "gathered": (NUMBERS.map(nap).prefetch().shuffle(seed=0).batch(2), "map(nap)", "waiting", "threads"),
    "one branch": (D.zip(NUMBERS.map(short_nap), NUMBERS.map(nap)).batch(2), "map(nap)", "waiting", "threads"),
    "beside busier workers": (
        NUMBERS.map(nap).map(lambda x: nap(nap(x)), 8).batch(3),
        "map(nap)",
        "waiting",
        "threads",
    ),
    "filter": (NUMBERS.filter(spin).batch(2), "filter(spin)", *PURE_PYTHON),
    "generator": (D.from_generator(napping).batch(2), "from_generator(napping)", "waiting", "threads"),
}
if HAS_GIL:
    PLANTED["python on threads"] = (NUMBERS.map(spin, 4).batch(2).prefetch(), "map(spin)", *PURE_PYTHON)


@pytest.mark.parametrize("name", PLANTED)
def test_it_finds_the_planted_stage_and_says_what_to_change(name):
    dataset, label, cause, change = PLANTED[name]
    report = fl.profile(dataset, batches=15)
    assert (report.bottleneck.label, report.cause, changes(report)[0]) == (label, cause, change), report
    assert sum(row.share for row in report.stages) == pytest.approx(1)
    assert f"Bottleneck: {label}." in str(report)


@pytest.mark.parametrize("calls", [None, 2])
def test_it_looks_into_the_children_of_an_interleave(calls):
    ds = NUMBERS.interleave(lambda _: D.range(6).map(quick).map(nap), 2, num_parallel_calls=calls).batch(2)
    report = fl.profile(ds, batches=15)
    assert [(row.stage, row.depth) for row in report.stages] == [
        ("range", 0),
        ("interleave", 0),
        ("range", 1),
        ("map", 1),
        ("map", 1),
        ("batch", 0),
    ]
    assert report.bottleneck.label == "map(nap)"
    assert "interleave" in report.advice[0].text


@pytest.mark.parametrize("calls", [None, 3])
def test_waiting_for_the_gil_is_blamed_on_the_child_that_holds_it(calls):
    ds = NUMBERS.interleave(lambda _: D.range(50).map(spin), 3, num_parallel_calls=calls).batch(2).prefetch()
    report = fl.profile(ds, batches=15)
    assert (report.bottleneck.label, report.cause, changes(report)[0]) == ("map(spin)", *PURE_PYTHON), report


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's waits")
def test_python_that_lets_go_of_the_gil_before_it_must_is_still_python():
    def spin_and_yield(x):
        deadline = time.thread_time() + 0.003
        while time.thread_time() < deadline:
            pass
        time.sleep(0)
        return x

    report = fl.profile(NUMBERS.map(spin_and_yield).batch(2), batches=40)
    assert (report.cause, changes(report)[0]) == PURE_PYTHON, report


def test_cheap_calls_should_be_vectorized():
    report = fl.profile(D.counter().map(lambda x: x * 2 + x // 3 + x % 5).batch(1000), batches=300)
    assert changes(report)[0] == "vectorized", report


def test_processes_are_told_from_threads():
    report = fl.profile(NUMBERS.map(lambda x: time.sleep(0.01), 1, executor="process"), batches=5)
    assert (report.bottleneck.stage, report.cause) == ("map", "workers")


def test_cache_and_prefetch_are_advised_only_where_they_apply():
    assert changes(fl.profile(NUMBERS.map(nap), 5)) == ["threads", "cache", "prefetch"]
    assert changes(fl.profile(NUMBERS.random_map(lambda x, _: x, seed=0).map(nap).prefetch(), 5)) == ["threads"]
    assert "first whole pass" in fl.profile(NUMBERS.map(nap).cache().prefetch(), 5).advice[-1].text


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_short_dataset_is_profiled_to_its_end(length):
    report = fl.profile(D.range(length))
    assert (report.batches, report.stages[0].elements) == (length, length)
    assert f"{length} batch" in str(report)


def test_it_leaves_no_threads_even_after_an_error():
    before = set(threading.enumerate())
    fl.profile(NUMBERS.map(quick, 3).prefetch(), 3)
    with pytest.raises(ZeroDivisionError):
        fl.profile(NUMBERS.map(lambda x: 1 // int(x), 3).prefetch())
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
    assert set(threading.enumerate()) <= before


def test_bad_arguments_are_refused():
    for arguments in [iter(NUMBERS)], [NUMBERS, 0], [D.range(fl.placeholder(np.int64, ()))]:
        with pytest.raises(fl.InvalidArgumentError):
            fl.profile(*arguments)


def test_users_text_stays_text():
    def function(x):
        return nap(x)

    function.__name__ = name = '<script>alert("&amp;")</script>\x1b[2J'
    report, tags, texts = fl.profile(NUMBERS.map(function), 3), set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
    assert f"map({name})" in texts
    assert "\x1b" not in str(report)


def test_the_trace_has_nested_slices_on_named_tracks(tmp_path):
    fl.profile(NUMBERS.map(short_nap, 3).batch(4).prefetch(), 10, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = sorted((event for event in events if event["ph"] == "X"), key=lambda e: (e["tid"], e["ts"], -e["dur"]))
    assert {event["name"] for event in slices} >= {"range", "map(short_nap)", "batch", "prefetch", "prefetch: wait"}
    assert {event["tid"] for event in slices} == set(tracks)
    assert 2 <= sum("worker of map(short_nap)" in name for name in tracks.values()) <= 3
    for _, track in groupby(slices, lambda event: event["tid"]):
        open_until = []
        for event in track:
            start, stop = round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)
            open_until = [end for end in open_until if end > start]
            assert all(stop <= end for end in open_until)
            open_until.append(stop)
