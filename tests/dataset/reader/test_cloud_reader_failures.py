"""`cloud_reader` when trainers, which here are real processes, or etcd itself fail."""

import contextlib
import itertools
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from etcd_server import EtcdServer
from recordio_writer import write_recordio
from remote_servers import Relay, free_port, serving

import feedline as fl
from feedline.reader._cloud import cloud_reader

ALL = list(range(100))
# Prints each sample, and waits for a line before it asks for the next.
TRAINER = """
import sys
from feedline.reader import batch
from feedline.reader.creator import cloud_reader

reader = cloud_reader(sys.argv[1], sys.argv[2], int(sys.argv[4]), outage_sec=60)
for samples in batch(reader, 7)() if sys.argv[3] == "batches" else ([sample] for sample in reader()):
    print(*samples, flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def etcd(tmp_path):
    with EtcdServer(tmp_path) as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return write_recordio(tmp_path / "data", map(pickle.dumps, ALL), records_per_chunk=10)


class Trainer(subprocess.Popen):
    def steps(self, count):
        """Returns with the trainer in the middle of its last step."""
        self.stdin.write("\n" * (count - 1))
        self.stdin.flush()
        return [int(word) for _ in range(count) for word in self.stdout.readline().split()]

    def rest(self):
        self.stdin.close()
        numbers = [int(word) for word in self.stdout.read().split()]
        assert self.wait() == 0
        return numbers


@pytest.fixture
def trainer(etcd, path):
    def start(mode="samples", timeout=2):
        command = [sys.executable, "-c", TRAINER, path, etcd.url, mode, str(timeout)]
        process = stack.enter_context(Trainer(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def take(iterator, count):
    return list(itertools.islice(iterator, count))


def test_processes_share_a_pass(trainer):
    trainers = [trainer() for _ in range(3)]
    first = [number for process in trainers for number in process.steps(1)]
    with ThreadPoolExecutor(3) as pool:
        assert sorted(itertools.chain(first, *pool.map(Trainer.rest, trainers))) == ALL


def test_a_task_whose_last_record_was_in_hand_goes_to_a_survivor_who_had_run_out(etcd, path, trainer):
    victim = trainer()
    assert victim.steps(20) == ALL[:20]
    reader = cloud_reader(path, etcd.url)
    survivor = reader()
    assert take(survivor, 80) == ALL[20:]
    victim.kill()
    assert list(survivor) == ALL[10:20]
    assert list(reader()) == ALL


def test_a_task_that_keeps_killing_its_trainers_is_never_given_up(etcd, tmp_path, path, trainer):
    write_recordio(path, map(pickle.dumps, range(3)))
    for _ in range(4):
        victim = trainer(timeout=1)
        assert victim.steps(2) == [0, 1]
        victim.kill()
    assert list(cloud_reader(path, etcd.url)()) == [0, 1, 2]


def test_a_batch_that_spans_tasks_is_not_lost(etcd, path, trainer):
    victim = trainer("batches")
    trained = victim.steps(12)[:-7]
    victim.kill()
    assert sorted({*trained, *(again := list(cloud_reader(path, etcd.url)()))}) == ALL
    assert len(again) < len(ALL)


def test_a_trainer_that_wakes_up_late_cannot_finish_a_task_that_another_holds(etcd, path, trainer):
    write_recordio(path, map(pickle.dumps, range(10)))
    sleeper = trainer()
    assert sleeper.steps(10) == ALL[:10]
    sleeper.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool, cloud_reader(path, etcd.url)() as successor:
        assert take(successor, 4) == ALL[:4]
        sleeper.send_signal(signal.SIGCONT)
        rest = pool.submit(sleeper.rest)
        with pytest.raises(TimeoutError):
            rest.result(1)
    assert rest.result() == ALL[4:10]


def test_a_lease_that_lapsed_with_nobody_waiting_repeats_nothing(trainer):
    sleeper = trainer(timeout=1)
    seen = sleeper.steps(5)
    sleeper.send_signal(signal.SIGSTOP)
    time.sleep(2)
    sleeper.send_signal(signal.SIGCONT)
    assert sorted(seen + sleeper.rest()) == ALL


@pytest.mark.parametrize("ending", ["pass", "1 / 0"])
def test_a_program_that_ends_with_its_iterator_open_loses_nothing(etcd, path, run_python, ending):
    script = f"""
        import sys
        from feedline.reader.creator import cloud_reader
        iterator = cloud_reader(sys.argv[1], sys.argv[2], 1)()
        for _ in range(20):
            next(iterator)
        {ending}
    """
    assert "Exception ignored" not in run_python(script, path, etcd.url, check=False).stderr
    assert sorted(cloud_reader(path, etcd.url)()) == ALL[10:]


def test_etcd_is_killed_and_restarted_in_the_middle_of_a_pass(etcd, trainer):
    trainers = [trainer(), trainer()]
    seen = [number for process in trainers for number in process.steps(13)]
    etcd.kill()
    with ThreadPoolExecutor(2) as pool:
        shares = pool.map(Trainer.rest, trainers)
        time.sleep(2.5)
        etcd.start()
        assert sorted(itertools.chain(seen, *shares)) == ALL


def test_a_long_outage_is_an_error_after_which_the_pass_goes_on(etcd, path):
    reader = cloud_reader(path, etcd.url, 2)
    iterator = reader()
    seen = take(iterator, 13)
    etcd.kill()
    seen += take(iterator, 7)
    for _ in range(2):
        with pytest.raises(fl.Error, match=etcd.url):
            next(iterator)
    etcd.start()
    assert Counter([*seen, *reader()]) == Counter(ALL + ALL[10:20])


def test_an_etcd_that_lost_its_data_is_an_error_and_not_the_end(etcd, path):
    reader = cloud_reader(path, etcd.url, outage_sec=60)
    iterator = reader()
    take(iterator, 13)
    etcd.kill()
    shutil.rmtree(etcd.folder)
    etcd.start()
    with pytest.raises(fl.FailedPreconditionError, match="gone from etcd"):
        list(iterator)
    assert list(reader()) == ALL


def test_requests_that_were_carried_out_but_not_answered(etcd, path):
    with serving(Relay(etcd.port)) as relay:
        turns = itertools.cycle([0, float("inf")])

        def lose_every_other_answer(request):
            relay.longest_answer = next(turns) if "txn" in request else float("inf")

        relay.refuses = lose_every_other_answer
        assert list(cloud_reader(path, f"127.0.0.1:{relay.port}", task_bytes=300)()) == ALL
        assert relay.cuts > 10


def test_an_unreachable_etcd_is_an_error_that_names_the_endpoints(path):
    pytest.importorskip("etcd3gw")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoints = [f"http://127.0.0.1:{port}" for port in (free_port(), silent.getsockname()[1])]
        with pytest.raises(
            ConnectionError, match=r"within 1 s at {} \(Connection refused\), {} \(timed out\)".format(*endpoints)
        ):
            cloud_reader(path, endpoints, timeout_sec=1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is needed to make a certificate")
def test_tls_with_a_client_certificate(tmp_path, path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /O=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    cert, key = tmp_path / "cert", tmp_path / "key"
    options = f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"
    with EtcdServer(tmp_path, *options, scheme="https") as etcd:
        assert list(cloud_reader(path, etcd.url, tls={"ca_cert": cert, "cert_cert": cert, "cert_key": key})()) == ALL
        with pytest.raises(ConnectionError, match="certificate"):
            cloud_reader(path, etcd.url, 0.5)
