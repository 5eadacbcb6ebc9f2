"""Every call that a release accepted is still accepted, and means the same. Its golden folder lists them."""

import ast
import inspect
import re
from inspect import Parameter
from pathlib import Path

import pytest
from public_api import MODULES, describe, public_things, signature_of

LISTINGS = sorted(Path(__file__).with_name("golden").glob("v*/api.txt"))
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_in(text):
    """Those of a signature such as "(a, b=1)", with each default as its source text."""
    (function,) = ast.parse(f"def function{text}: pass").body
    for defaults in (function.args.defaults, function.args.kw_defaults):
        defaults[:] = [default and ast.Constant(ast.unparse(default)) for default in defaults]
    namespace = {}
    exec(ast.unparse(function), namespace)
    return list(inspect.signature(namespace["function"]).parameters.values())


def breaks(released, current):
    """The ways in which a call that fits `released` would fail, or mean something else."""
    old, new = parameters_in(released), parameters_in(current)
    by_name = {parameter.name: parameter for parameter in new}
    for position, was in enumerate(old):
        now = by_name.get(was.name)
        if was.kind in VARIADIC:
            now = next((each for each in new if each.kind is was.kind), None)
        if now is None:
            yield f"{was.name} is gone"
        elif now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{was.name} cannot be passed as before"
        elif was.kind <= Parameter.VAR_POSITIONAL and new.index(now) != position:
            yield f"{was.name} has moved"
        elif was.default not in (Parameter.empty, now.default):
            yield f"{was.name} has another default"
    known = {parameter.name for parameter in old}
    for added in new:
        if added.name not in known and added.kind not in VARIADIC and added.default is Parameter.empty:
            yield f"{added.name} is new and required"


@pytest.mark.parametrize("listing", LISTINGS, ids=lambda path: path.parent.name)
def test_what_a_release_offered_is_still_offered(listing):
    things = {name: thing for module in MODULES for name, thing in public_things(module)}
    problems = []
    for line in listing.read_text().splitlines():
        name, rest = re.fullmatch(r"((?:\w|\.|\(\)\.)+)(.*)", line).groups()
        if name not in things:
            problems.append(f"{name} is gone")
        elif rest.startswith("("):
            problems += [f"{name}: {problem}" for problem in breaks(rest, signature_of(things[name]))]
        elif inspect.isclass(things[name]):
            lost = set(rest.removeprefix(": ").split(", ")) - {base.__name__ for base in things[name].__mro__}
            problems += [f"{name} is no longer a {base}" for base in lost]
        elif describe(name, things[name]) != line:
            problems.append(f"{name} is something else")
    assert problems == []


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("(a, b=1, *, c=None)", []),
        ("(a=0, b=1, c=None, d=2, *, e=3, **more)", []),
        ("(a, *, c=None)", ["b is gone"]),
        ("(a, *, b=1, c=None)", ["b cannot be passed as before"]),
        ("(a, d=2, b=1, *, c=None)", ["b has moved"]),
        ("(a, b=2, *, c)", ["b has another default", "c has another default"]),
        ("(a, b=1, *, c=None, d)", ["d is new and required"]),
    ],
)
def test_the_comparison_finds_each_kind_of_break(current, expected):
    assert list(breaks("(a, b=1, *, c=None)", current)) == expected
