"""Processes that form a gloo group over loopback, and run the tests' functions for as long as they are needed."""

import multiprocessing
import os
import runpy
import tempfile
import traceback
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait


class GlooRanks:
    """`ranks(function, ...)` calls a module-level function on every rank, and returns the results in rank order."""

    def __init__(self, size):
        self.size, self._processes, self._pipes = size, [], []

    def __call__(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function.__code__.co_filename, function.__name__, args, kwargs))
        results, failures = {}, []
        try:
            # Once one has failed, the others may be waiting for it.
            while (waiting := set(self._pipes) - set(results)) and (ready := wait(waiting, 5 if failures else None)):
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    failures += [failure] if failure else []
        finally:
            if len(results) < self.size:
                self.close()
        assert not failures, failures[0]
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(theirs, rank, self.size, self._folder.name)))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()


def _serve(pipe, rank, size, folder):
    import torch.distributed

    os.chdir(folder)
    if size > 1:
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
        # The frameworks want one named. They find the group running, and open nothing.
        os.environ["MASTER_PORT"] = "0"
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), size, rank)
    names_in, environment = cache(runpy.run_path), dict(os.environ)
    while True:
        path, name, args, kwargs = pipe.recv()
        # Lightning removes WORLD_SIZE when it has finished.
        os.environ.update(environment)
        try:
            pipe.send((names_in(path)[name](*args, **kwargs), None))
        except Exception:
            pipe.send((None, f"On rank {rank}: {traceback.format_exc(-6)}"))
