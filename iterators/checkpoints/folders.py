"""The files in a `Saver`'s folder: one for each step, or with several ranks, one for each step and rank."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from feedline.formats.errors import InvalidArgumentError
from feedline.formats.storage.files import folder_of, is_file, is_folder, join_path, list_folder
from feedline.formats.storage.store import RefusedError
from feedline.formats.storage.urls import Url, is_web
from feedline.iterators.checkpoints.state import PathArgument

_NUMBER = r"(0|[1-9]\d*)"
_FILE_NAME = re.compile(rf"feedline-{_NUMBER}(?:(?:\.run-([0-9a-f]+))?\.rank-{_NUMBER}-of-([1-9]\d*))?\.json")


class SavedStep(NamedTuple):
    """The parts that belong together. `run` stands for their `run_id`."""

    step: int
    num_ranks: int = 1
    run: str = ""

    def path(self, directory: PathArgument, rank: int) -> str:
        run = f".run-{self.run}" if self.run else ""
        part = "" if self.num_ranks == 1 else f"{run}.rank-{rank}-of-{self.num_ranks}"
        return join_path(directory, f"feedline-{self.step}{part}.json")


def run_name(run_id: object) -> str:
    """Any id is fit for a file's name this way."""
    return "" if run_id is None else hashlib.sha256(str(run_id).encode()).hexdigest()[:12]


def parsed_name(name: str) -> tuple[SavedStep, int] | None:
    """The step and rank of a file of ours."""
    if not (match := _FILE_NAME.fullmatch(name)):
        return None
    step, run, rank, num_ranks = match.groups()
    return SavedStep(int(step), int(num_ranks or 1), run or ""), int(rank or 0)


class SavedSteps:
    """What one listing of a folder found. Unless `must_list`, a server that refuses to list shows nothing."""

    def __init__(self, directory: PathArgument, *, must_list: bool = True) -> None:
        try:
            names = [] if is_file(directory) else list_folder(directory)
        except RefusedError:
            if must_list:
                raise
            names = []
        self.ranks: dict[SavedStep, set[int]] = defaultdict(set)
        for saved, rank in filter(None, map(parsed_name, names)):
            self.ranks[saved].add(rank)
        self.whole = sorted(saved for saved, ranks in self.ranks.items() if ranks >= set(range(saved.num_ranks)))
        self.unfinished = sorted(self.ranks.keys() - set(self.whole))


def could_be_listed(directory: str) -> bool:
    """A web server may answer 404 for a folder that it does not list, as it does for one that is not there."""
    while is_web(directory):
        with suppress(RefusedError, InvalidArgumentError):
            if is_folder(directory):
                return True
        if not Url.parse(directory).path:
            return False
        directory = folder_of(directory)
    return True
