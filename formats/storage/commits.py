"""Keeping the files of a repository's branch at one commit, although the branch moves."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_chosen: ContextVar[dict[str, str] | None] = ContextVar("commits", default=None)


def chosen_commits() -> dict[str, str]:
    """Each branch's commit, to read and to add to. Outside `at_one_commit`, there are none yet."""
    return {} if (commits := _chosen.get()) is None else commits


def at_one_commit(build: Callable[P, R]) -> Callable[P, R]:
    """`build`, such that all the sources which its calls make get the same commit of a branch."""
    commits: dict[str, str] = {}

    def pinning(*arguments: P.args, **keywords: P.kwargs) -> R:
        token = _chosen.set(commits)
        try:
            return build(*arguments, **keywords)
        finally:
            _chosen.reset(token)

    return pinning
