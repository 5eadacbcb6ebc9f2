"""A save may come between any two lines of `next`, and so may Ctrl-C or a fork."""

import json
import sys
import threading
from itertools import islice

import model
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import block_size, build, pipelines

import feedline as fl

D = fl.Dataset
pytestmark = pytest.mark.filterwarnings("ignore:This seeded dataset")


def saves_inside(saveable, steps, every=1):
    """What `steps` gives, and each state that a signal handler could have taken, with the count delivered by then."""
    seen, saves, lines = [], set(), 0

    def on_line(frame, event, _):
        nonlocal lines
        lines += 1
        if not lines % every:
            saves.add((len(seen), json.dumps(saveable.state_dict())))
        return on_line

    before = sys.gettrace()
    sys.settrace(on_line)
    try:
        seen.extend(steps)
    finally:
        sys.settrace(before)
    return seen, saves


@settings(max_examples=settings.default.max_examples // 4)
@given(pipeline=pipelines(depth=3), rows=st.sampled_from([2, 7, 1000]), workers=st.sampled_from([None, 2]))
def test_a_save_from_inside_next_is_right(tmp_path_factory, pipeline, rows, workers):
    expected = list(model.run(pipeline))
    with block_size(rows):
        ds = build(pipeline, tmp_path_factory.getbasetemp(), workers)
        with iter(ds) as it:
            _, saves = saves_inside(it, islice(it, 12), every=11)
        for delivered, state in saves:
            resumed = iter(ds)
            resumed.load_state_dict(json.loads(state))
            assert list(resumed) in (expected[delivered:], expected[delivered + 1 :])


def test_a_save_while_an_initializer_runs_is_from_before_or_after():
    count = fl.placeholder(int, ())
    it = D.range(count).make_initializable_iterator()
    it.initialize({count: 3})
    before = json.dumps(it.state_dict())
    _, saves = saves_inside(it, map(it.initialize, [{count: 5}]))
    assert {state for _, state in saves} == {before, json.dumps(it.state_dict())}


def test_a_save_while_a_loader_makes_its_first_batch_keeps_the_samplers_order():
    def loader():
        class Sampler:
            def __init__(self):
                self.generator = np.random.default_rng(0)

            def __iter__(self):
                return iter(self.generator.permutation(9).tolist())

        return fl.DataLoader(list(range(9)), None, sampler=Sampler())

    expected, first = list(loader()), loader()
    for delivered, state in saves_inside(first, islice(iter(first), 2), every=5)[1]:
        resumed = loader()
        resumed.load_state_dict(json.loads(state))
        assert list(resumed) in (expected[delivered:], expected[delivered + 1 :])


def test_another_thread_saves_while_a_read_is_stuck():
    inside, go = threading.Event(), threading.Event()
    ds = D.range(9).map(lambda x: (inside.set(), go.wait(), x)[-1] if x == 1 else x)
    it = iter(ds)
    next(it)
    reader = threading.Thread(target=next, args=(it,))
    reader.start()
    inside.wait()
    state = it.state_dict()
    go.set()
    reader.join()
    it.load_state_dict(state)
    assert list(it) == list(range(1, 9))


def test_an_interrupt_in_one_of_our_finalizers_comes_again(run_python):
    script = """
        import signal, sys, time, feedline as fl
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def numbers():
            try:
                yield from range(9)
            finally:
                signal.raise_signal(signal.SIGINT)

        it = iter(fl.Dataset.from_generator(numbers))
        next(it)
        try:
            del it
            time.sleep(60)
        except KeyboardInterrupt:
            print("interrupted")
    """
    done = run_python(script)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


FORKING = """
    import os, sys, threading, feedline as fl

    def in_a_child(work):
        if not (child := os.fork()):
            work()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("child", ["lambda: None", "lambda: list(it)", "it.close"])
def test_a_fork_leaves_a_filling_cache_whole(run_python, child):
    script = f"""
    ds = fl.Dataset.range(30_000).map(lambda x: x % 2 == 0).cache("cache").prefetch()
    it = iter(ds)
    head = [next(it) for _ in range(20_000)]
    in_a_child({child})
    print(head + list(it) == list(ds) == [x % 2 == 0 for x in range(30_000)], os.path.exists("cache"))
    """
    assert run_python(FORKING + script).stdout == "True True\n"


def test_a_fork_leaves_an_open_writer_and_a_generator_to_the_parent(run_python):
    script = """
    def numbers():
        try:
            yield from range(9)
        finally:
            print("finished", flush=True)

    it = iter(fl.Dataset.from_generator(numbers))
    with fl.TFRecordWriter("records") as writer:
        writer.write(b"%d" % next(it))
        if not (child := os.fork()):
            it.close()
            os._exit(0)
        os.waitpid(child, 0)
        list(it)
    print(list(fl.TFRecordDataset("records")))
    """
    assert run_python(FORKING + script).stdout == "finished\n[b'0']\n"


@pytest.mark.parametrize("path", ["records", "memory://bucket/records"])
def test_a_child_that_exits_leaves_an_unclosed_writer_to_the_parent(run_python, path):
    pytest.importorskip("fsspec")
    script = f"""
    writer = fl.TFRecordWriter({path!r})
    writer.write(b"once")
    in_a_child(lambda: None)
    writer.close()
    print(list(fl.TFRecordDataset({path!r})))
    """
    # Python warns of a fork beside any thread, such as one that served a request.
    done = run_python(FORKING + script, env={"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"})
    assert (done.stdout, done.stderr) == ("[b'once']\n", "")


def test_a_child_reads_on_although_another_thread_was_reading(run_python):
    script = """
    inside, go, parent = threading.Event(), threading.Event(), os.getpid()

    def slow(x):
        if os.getpid() == parent and x == 1:
            inside.set(), go.wait()
        return int(x)

    it = iter(fl.Dataset.range(5).map(slow, 2).prefetch())
    next(it)
    threading.Thread(target=next, args=(it,), daemon=True).start()
    inside.wait()
    in_a_child(lambda: print(list(it)))
    """
    assert run_python(FORKING + script).stdout == "[1, 2, 3, 4]\n"
