"""Maps on a real Ray cluster of two nodes."""

import os
import signal
import time
from importlib.util import find_spec
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline.testing import assert_same

D = fl.Dataset
pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")

ON_A_CLUSTER = """
    import sys
    import local_ray, test_ray
    with local_ray.cluster_of(1, 2) as cluster:
        for name, check in vars(test_ray).items():
            if name.startswith("check_"):
                check(cluster, sys.argv[1])
                print(name)
"""


def test_on_a_cluster(run_python, tmp_path):
    """In a process of its own, since Ray's threads and signal handlers would outlast it in this one."""
    here = os.path.dirname(__file__)
    folders = [here, os.path.join(here, os.pardir, os.pardir, "support")]
    done = run_python(ON_A_CLUSTER, tmp_path, env={"PYTHONPATH": os.pathsep.join(folders)})
    assert done.stdout.count("check_") == 5


def test_the_program_must_have_initialized_ray(run_python):
    script = "import feedline as fl; list(fl.Dataset.range(3).map(abs, 2, executor='ray'))"
    assert "Call ray.init()" in run_python(script, check=False).stderr


def check_order_draws_and_checkpoints_are_those_of_local_workers(cluster, folder):
    def build(executor):
        noisy = (
            D.range(300).shuffle(20, seed=0).random_map(lambda x, rng: x + rng.random(9000), 1, 3, executor=executor)
        )
        return iter(noisy.batch(7))

    remote, local, resumed = build("ray"), build("thread"), build("ray")
    assert_same(list(islice(remote, 9)), list(islice(local, 9)))
    assert remote.state_dict() == local.state_dict()
    resumed.load_state_dict(local.state_dict())
    assert_same(list(resumed), list(local))
    array = next(iter(D.range(1).map(lambda _: np.zeros(10**6), fl.AUTOTUNE, executor="ray")))
    assert array.flags.writeable


def check_work_in_flight_is_bounded(cluster, folder):
    """Each result fills a task's budget of bytes, so a task has one element however long it takes."""
    pulled = []
    numbers = D.from_generator(lambda: (pulled.append(x) or x for x in range(10**6)))
    with iter(numbers.map(lambda x: np.zeros(4 << 20, np.uint8), 2, executor="ray")) as it:
        for taken in range(1, 12):
            next(it)
            assert len(pulled) <= taken + 5


def check_an_exception_keeps_its_type_and_place(cluster, folder):
    it = iter(D.range(100).map(lambda x: 1 // int(x - 50), 2, executor="ray"))
    assert len(list(islice(it, 50))) == 50
    with pytest.raises(ZeroDivisionError, match="element 50"):
        next(it)


def check_losing_a_worker_loses_nothing(cluster, folder):
    def die_once(x):
        if x == 40 and not os.path.exists(f"{folder}/died"):
            open(f"{folder}/died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return int(x)

    assert list(D.range(100).map(die_once, 3, executor="ray")) == list(range(100))
    assert os.path.exists(f"{folder}/died")
    with pytest.raises(fl.WorkerError, match="WorkerCrashedError"):
        list(D.range(1).map(lambda _: os._exit(1), 1, executor="ray"))


def check_losing_a_node_loses_nothing(cluster, folder):
    import ray

    def where(x):
        time.sleep(0.03)
        return int(x), ray.get_runtime_context().get_node_id(), np.zeros(30_000)

    (node,) = cluster.worker_nodes
    found, removed = [], False
    for x, node_id, _ in D.counter().map(where, 3, executor="ray"):
        found.append(x)
        if not removed and node_id == node.node_id:
            cluster.remove_node(node, allow_graceful=False)
            removed, last = True, x + 30
        if removed and x == last:
            break
    assert found == list(range(last + 1))
