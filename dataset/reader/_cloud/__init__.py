"""`cloud_reader`: trainers share each pass over some files, through etcd."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, Literal
from urllib.parse import quote

from feedline._dataset import _dataset
from feedline.formats.arguments import function, integer
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.recordio import RecordIOFormat
from feedline.formats.records.format import DEFAULT_MAX_RECORD_BYTES, RecordFormat
from feedline.formats.storage.files import expand_paths, file_identity, file_size, file_sizes, path_text
from feedline.formats.storage.patterns import split_patterns
from feedline.formats.text import TextFormat
from feedline.formats.tfrecord import TFRecordFormat
from feedline.iterators.iterator import Iterator
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.run import Run
from feedline.reader._cloud.etcd import Cluster, parse_endpoints
from feedline.reader._cloud.queue import CloudJob, TaskQueue
from feedline.reader._cloud.source import Decorator, Delivery, SharedPass
from feedline.reader._cloud.tasks import SharedFiles, shared_key
from feedline.reader._conversion import Reader, _Count
from feedline.reader._unpickle import load_sample

# The number is that of the layout of the keys.
_ROOT = "/feedline/1"
_LEAST_TASKS = 64
_LARGEST_TASK_BYTES = 1 << 26
_TLS_FILES = ("ca_cert", "cert_cert", "cert_key")


class CloudReader(Reader[Any]):
    """Each call takes part in one pass."""

    def __init__(self, plan: SharedPass) -> None:
        super().__init__(_dataset(plan), _Count(), [])
        self._plan = plan

    @property
    def next_pass(self) -> int:
        """The job's number for the pass that the next call takes part in, counted from 0."""
        return self._plan.job.next_pass

    def __call__(self) -> Iterator[Any]:
        return _Trainer(self._plan)


class _Trainer(OneShotIterator[Any]):
    """Lets its source see how much has been delivered."""

    def __init__(self, plan: SharedPass) -> None:
        self._progress = Delivery()
        direct = replace(plan, held_later=0, progress=self._progress)
        super().__init__(start_run(direct, plan.job.next_pass))
        self._progress.lock = self._lock

    def close(self) -> None:
        with self._leaving(used_last=True):
            super().close()

    def __exit__(self, *exception: object) -> None:
        with self._leaving(used_last=exception[0] is None):
            super().close()

    def _refill(self) -> list[Any]:
        ready = self._progress.undelivered = super()._refill()
        return ready

    def _adopt(self, run: Run | None) -> None:
        with self._leaving(used_last=True):
            super()._adopt(run)

    @contextmanager
    def _leaving(self, *, used_last: bool) -> Generator[None, None, None]:
        # Closing empties the list, and delivers none of it.
        self._progress.undelivered, self._progress.used_last = self._progress.undelivered.copy(), used_last
        try:
            yield
        finally:
            self._progress.used_last = False


def cloud_reader(
    paths: Any,
    etcd_endpoints: Any,
    timeout_sec: float = 5,
    buf_size: int = 64,
    *,
    job: str | None = None,
    format: Literal["recordio", "tfrecord", "text"] = "recordio",
    decode: Callable[[Any], Any] | Literal["auto"] | None = "auto",
    per_task: Decorator | None = None,
    task_bytes: int | None = None,
    outage_sec: float | None = None,
    tls: Mapping[str, Any] | None = None,
    encoding: str | None = "utf-8",
    skip_header_lines: int = 0,
    on_corrupt: str = "error",
    max_record_bytes: int = DEFAULT_MAX_RECORD_BYTES,
) -> CloudReader:
    """Shares the records of each pass among whichever trainers are running, through etcd. It needs the `etcd` extra.

    The files are cut into tasks. Each task goes to one trainer, and again to another if that one dies. Trainers may
    join and leave at any time. This call connects to etcd and registers the files.

    Args:
        paths: Files, folders, URLs or patterns, in a list or with commas between them, in any order.
        etcd_endpoints: The cluster's members, in a list or with commas between them. One that fails is passed over.
        timeout_sec: How long a silent trainer keeps its tasks, and how long etcd may be unreachable.
        buf_size: How many samples the decorators around this reader may hold before the trainer sees them.
        job: A name for the run. Trainers share passes if they have the same files, format, cluster and `job`.
        format: `"recordio"`, `"tfrecord"` or `"text"`.
        decode: A function of each record, or `None` for the records as they are. By default RecordIO records are
            unpickled, but only plain data and NumPy arrays; TFRecord gives `bytes`, and text `str`.
        per_task: A decorator to apply to each task. The task is then done only when all its results have been used.
        task_bytes: A task's size. By default it is a 64th of the data, and at most 64 MiB.
        outage_sec: How long etcd may be unreachable once it has been reached; `timeout_sec` by default.
        tls: A dict of the paths `ca_cert`, `cert_cert` and `cert_key`. etcd's user accounts are not supported.
        encoding: For text, as for `fl.TextLineDataset`.
        skip_header_lines: For text, as for `fl.TextLineDataset`.
        on_corrupt: As for the file sources.
        max_record_bytes: As for the file sources.

    Returns:
        A reader. Each call takes part in one pass, whose number is its `next_pass`.

    Raises:
        ConnectionError: etcd cannot be reached. It is also a `fl.Error`.
    """
    timeout = _seconds("timeout_sec", timeout_sec)
    outage = timeout if outage_sec is None else _seconds("outage_sec", outage_sec)
    held_later = max(0, integer("buf_size", buf_size))
    if not isinstance(job, str | None):
        raise InvalidArgumentError(f"job must be a string that names this run, not {job!r}")
    if on_corrupt not in ("error", "skip"):
        raise InvalidArgumentError(f'on_corrupt must be "error" or "skip", not {on_corrupt!r}')
    if decode == "auto":
        decode = load_sample if format == "recordio" else None
    decoder = None if decode is None else function("decode", decode)
    decorator = None if per_task is None else function("per_task", per_task)
    cluster = Cluster(parse_endpoints(etcd_endpoints, "https" if tls else "http"), _tls_files(tls or {}))
    record_format = _record_format(format, encoding, skip_header_lines, max_record_bytes)
    files = _shared_files(paths, record_format, task_bytes, on_corrupt == "skip")

    naming = shared_key([[file_identity(path) for path in files.paths], record_format.settings()])
    shared = CloudJob(cluster, f"{_ROOT}/{quote(job or '', safe='')}/{naming}", files, timeout, outage)
    with closing(TaskQueue(shared, timeout)) as queue:
        shared.next_pass = queue.current_pass()
    return CloudReader(SharedPass(shared, decoder, decorator, held_later))


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InvalidArgumentError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def _tls_files(tls: Any) -> dict[str, str]:
    if not isinstance(tls, Mapping) or not tls.keys() <= set(_TLS_FILES):
        raise InvalidArgumentError(f"tls must be a dict of paths with keys among {_TLS_FILES}")
    if absent := [path_text(path) for path in tls.values() if not os.path.isfile(path_text(path))]:
        raise InvalidArgumentError(f"tls names the file {absent[0]!r}, which does not exist")
    return {name: path_text(path) for name, path in tls.items()}


def _record_format(name: str, encoding: str | None, skip_header_lines: int, max_record_bytes: int) -> RecordFormat:
    if name == "text":
        return TextFormat(None, encoding, skip_header_lines, max_record_bytes=max_record_bytes)
    if name not in ("recordio", "tfrecord"):
        raise InvalidArgumentError(f'format must be "recordio", "tfrecord" or "text", not {name!r}')
    if encoding != "utf-8" or skip_header_lines:
        raise InvalidArgumentError('encoding and skip_header_lines are for format="text"')
    return (RecordIOFormat if name == "recordio" else TFRecordFormat)(max_record_bytes=max_record_bytes)


def _shared_files(patterns: Any, record_format: RecordFormat, task_bytes: int | None, skips: bool) -> SharedFiles:
    # Sorted, so that trainers agree however each spelt the list.
    paths = tuple(sorted(expand_paths(split_patterns(patterns)), key=file_identity))
    sizes = tuple(
        file_size(path) if size is None else size for path, size in zip(paths, file_sizes(paths), strict=True)
    )
    if task_bytes is None:
        task_bytes = min(max(1, sum(sizes) // _LEAST_TASKS), _LARGEST_TASK_BYTES)
    return SharedFiles(paths, sizes, record_format, integer("task_bytes", task_bytes, 1), skips)
