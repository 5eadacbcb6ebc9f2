"""A job's queue of tasks in etcd. Every trainer runs this same code, and there is no master.

    state       the pass, and how many files have been queued in it
    todo/TASK   a task that is not done. Its revision is that of the latest claim, and so fences off earlier holders
    held/TASK   under the holder's lease, so it goes when the holder dies
    cuts/HASH   how a file was cut into tasks, for later passes
    recent      under the lease of the latest trainer to claim: the job is in use

A pass is over when every file has been queued and `todo` is empty. Files are queued a few at a time, so no request
grows with the dataset.
"""

from __future__ import annotations

import json
import logging
import math
import os
import random
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from feedline.formats.errors import FailedPreconditionError
from feedline.iterators.runtime.cancellation import Scope, start_thread
from feedline.reader._cloud.etcd import (
    Cluster,
    Etcd,
    EtcdError,
    LeaseExpired,
    Operation,
    delete,
    get,
    get_folder,
    has_revision,
    put,
)
from feedline.reader._cloud.tasks import CloudTask, SharedFiles, shared_key

logger = logging.getLogger("feedline")

_FILES_AT_ONCE = 64
_RENEWALS_PER_LEASE = 4


@dataclass(eq=False)
class CloudJob:
    """What one reader knows of its job. `next_pass` is the pass that its next call takes part in."""

    cluster: Cluster
    root: str
    files: SharedFiles
    timeout: float
    outage: float
    next_pass: int = 0
    # Whether this trainer left `next_pass` before its end.
    left_early: bool = False


@dataclass(eq=False)
class Claim:
    name: str
    task: CloudTask
    revision: int
    # Another trainer took the task over, while this one's lease had lapsed.
    lost: bool = False


class Snapshot(NamedTuple):
    number: int
    queued_files: int
    revision: int
    free: list[Claim]
    held: list[str]
    is_over: bool
    in_use: bool


class TaskQueue:
    """One trainer's side of the queue, for one pass."""

    def __init__(self, job: CloudJob, patience: float) -> None:
        self._job, self._root = job, job.root
        self._etcd = Etcd(job.cluster, patience)
        self._heart: _Heartbeat | None = None
        self._random = random.Random(os.urandom(8))

    def current_pass(self) -> int:
        """The pass that a new trainer joins. One that has only just ended was its fellows', and is not repeated."""
        seen = self._registered(0)
        return seen.number + (seen.is_over and not seen.in_use)

    def begin(self, number: int) -> int:
        """Starts pass `number` unless it has started. Returns an earlier pass instead, if that is not over."""
        while (seen := self._registered(number)).number < number and seen.is_over:
            self._set_state(seen.revision, number, 0)
        return min(number, seen.number)

    def claim(self, number: int) -> Claim | list[str]:
        """A task of pass `number`, or else the names of those that are held: none, once the pass is over."""
        contended = False
        while (seen := self._look()).number <= number and not seen.is_over:
            if seen.free:
                # Trainers that all want the first task would get one each round.
                wanted = self._random.choice(seen.free) if contended else seen.free[0]
                if (claim := self._take(wanted)) is None:
                    contended = True
                elif claim.task.too_large:
                    self._cut(claim)
                else:
                    return claim
            elif seen.queued_files < len(self._job.files.paths):
                self._queue_files(seen)
            else:
                return seen.held
        return []

    def finish(self, claim: Claim) -> None:
        self._settle(claim, [delete(f"{self._root}/todo/{claim.name}")])

    def hand_back(self, claim: Claim, rest: CloudTask) -> None:
        self._settle(claim, [self._todo(claim.name, rest)])

    def close(self) -> None:
        """Whatever is still held goes to the others when the lease lapses."""
        if self._heart is not None:
            self._heart.stop()
        self._etcd.close()

    def _registered(self, first_pass: int) -> Snapshot:
        if not self._etcd.transaction([], [get(f"{self._root}/state")]).values:
            self._set_state(0, first_pass, 0)
        return self._look()

    def _look(self) -> Snapshot:
        root, todo, held = self._root, f"{self._root}/todo/", f"{self._root}/held/"
        reads = [get(f"{root}/state"), get(f"{root}/recent"), get_folder(f"{root}/todo"), get_folder(f"{root}/held")]
        values = self._etcd.transaction([], reads).values
        if f"{root}/state" not in values:
            raise FailedPreconditionError(
                f"The job's keys under {root} have gone from etcd in the middle of a pass, so nobody can tell which "
                "records were read. Keep etcd's data folder across restarts. Calling the reader starts the pass again."
            )
        text, revision = values[f"{root}/state"]
        state = json.loads(text)
        if state["sizes"] != shared_key(self._job.files.sizes):
            raise FailedPreconditionError(
                f"The sizes of {self._job.files.paths[0]} and the other files are not those that this job began with. "
                "Give every trainer the same data, or start a new job= on the new data."
            )
        tasks = {key.removeprefix(todo): value for key, value in values.items() if key.startswith(todo)}
        taken = [name for name in tasks if held + name in values]
        free = [
            Claim(name, CloudTask(*json.loads(value.text)), value.revision)
            for name, value in tasks.items()
            if held + name not in values
        ]
        is_over = not tasks and state["queued_files"] == len(self._job.files.paths)
        return Snapshot(
            state["pass"], state["queued_files"], revision, free, taken, is_over, f"{root}/recent" in values
        )

    def _set_state(self, revision: int, number: int, queued_files: int, *more: Operation) -> None:
        """Does nothing if another trainer came first."""
        key, state = f"{self._root}/state", {"pass": number, "queued_files": queued_files}
        text = json.dumps(state | {"sizes": shared_key(self._job.files.sizes)})
        self._etcd.transaction([has_revision(key, revision)], [put(key, text), *more])

    def _queue_files(self, seen: Snapshot) -> None:
        stop = min(seen.queued_files + _FILES_AT_ONCE, len(self._job.files.paths))
        tasks = map(self._job.files.whole, range(seen.queued_files, stop))
        self._set_state(seen.revision, seen.number, stop, *[self._todo(_name(task), task) for task in tasks])

    def _take(self, wanted: Claim) -> Claim | None:
        if self._heart is None:
            self._heart = _Heartbeat(self._job, self._etcd)
        held, token, lease = f"{self._root}/held/{wanted.name}", os.urandom(8).hex(), self._heart.lease
        try:
            outcome = self._etcd.transaction(
                [has_revision(f"{self._root}/todo/{wanted.name}", wanted.revision), has_revision(held, 0)],
                [self._todo(wanted.name, wanted.task), put(held, token, lease), put(f"{self._root}/recent", "", lease)],
                [get(held)],
            )
        except LeaseExpired:
            self._heart.replace_lease(lease, self._etcd)
            return None
        # If the answer to a first attempt was lost, the second finds the task held by ourselves.
        holder, revision = (token, outcome.revision) if outcome.succeeded else outcome.values.get(held, ("", 0))
        if holder != token:
            return None
        self._heart.claims.add(claim := Claim(wanted.name, wanted.task, revision))
        return claim

    def _cut(self, claim: Claim) -> None:
        try:
            key = f"{self._root}/cuts/{self._job.files.cutting_key(claim.task)}"
            known = self._etcd.transaction([], [get(key)]).values.get(key)
            pieces = [CloudTask(*task) for task in json.loads(known.text)] if known else self._job.files.cut(claim.task)
        except EtcdError:
            raise
        except Exception:
            self.hand_back(claim, claim.task)
            raise
        # The first piece has the name of the whole, and replaces it.
        self._settle(claim, [put(key, json.dumps(pieces)), *[self._todo(_name(task), task) for task in pieces]])

    def _settle(self, claim: Claim, changes: list[Operation]) -> None:
        assert self._heart is not None
        fence = has_revision(f"{self._root}/todo/{claim.name}", claim.revision)
        self._etcd.transaction([fence], [*changes, delete(f"{self._root}/held/{claim.name}")])
        self._heart.claims.discard(claim)

    def _todo(self, name: str, task: CloudTask) -> Operation:
        return put(f"{self._root}/todo/{name}", json.dumps(task))


def _name(task: CloudTask) -> str:
    return f"{task.file:09}-{task.first:015}"


class _Heartbeat:
    """Renews a lease on a thread of its own, so that a slow trainer is not taken for a dead one."""

    def __init__(self, job: CloudJob, etcd: Etcd) -> None:
        self._job, self._seconds = job, math.ceil(job.timeout)
        self.lease = etcd.grant_lease(self._seconds)
        self.claims: set[Claim] = set()
        self._lock, self._stopped, self._scope = threading.Lock(), threading.Event(), Scope()
        self._scope.listen(self._stopped.set)
        start_thread(self._scope, "etcd-lease", self._beat)

    def stop(self) -> None:
        self._scope.cancel()

    def replace_lease(self, expired: int, etcd: Etcd) -> None:
        """After a pause or an outage, takes back those tasks that nobody else has taken."""
        with self._lock:
            if self.lease != expired:
                return
            lease, root = etcd.grant_lease(self._seconds), self._job.root
            with suppress(LeaseExpired):
                for claim in [claim for claim in self.claims.copy() if not claim.lost]:
                    fence = has_revision(f"{root}/todo/{claim.name}", claim.revision)
                    if not etcd.transaction([fence], [put(f"{root}/held/{claim.name}", "again", lease)]).succeeded:
                        claim.lost = True
                        logger.warning(
                            "Another trainer took over this one's task in %s, so some records come twice. Raise "
                            "timeout_sec if trainers stall for longer than %d s.",
                            self._job.files.paths[claim.task.file],
                            self._seconds,
                        )
                self.lease = lease

    def _beat(self) -> None:
        with closing(Etcd(self._job.cluster, self._seconds / 2)) as etcd:
            while not self._stopped.wait(self._seconds / _RENEWALS_PER_LEASE):
                # Reading goes on through an outage. It becomes an error when the trainer next needs etcd.
                with suppress(EtcdError):
                    try:
                        etcd.renew_lease(lease := self.lease)
                    except LeaseExpired:
                        self.replace_lease(lease, etcd)
