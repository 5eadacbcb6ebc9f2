"""What `profile` returns, and how it is shown in a terminal and in a notebook."""

from __future__ import annotations

import json
import textwrap
from dataclasses import dataclass
from html import escape

from feedline._profile.trace import Slice, trace_events
from feedline._profile.verdict import Advice
from feedline._wording import counted, duration, figure, printable, table
from feedline.formats.storage.files import AnyPath, atomic_write

_HEADINGS = ("stage", "elements", "own time", "elements/s", "share")
_WIDTH = 100
_SHORT_RUN = 0.05


@dataclass(frozen=True)
class StageProfile:
    """One row. `depth` is above 0 for the stages of the datasets that an `interleave` or `flat_map` runs.

    `seconds` adds up the work of all the stage's threads. `share` is its part of the time for which stages held up
    their readers, so workers that kept ahead add nothing to it.
    """

    stage: str
    label: str
    depth: int
    elements: int
    seconds: float
    share: float

    @property
    def rate(self) -> float:
        """The elements that it gives in a second of its own time."""
        return self.elements / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    """Print it, or leave it as the last value of a notebook's cell."""

    stages: list[StageProfile]
    bottleneck: StageProfile
    # "waiting", "python", "native" or "workers".
    cause: str
    advice: list[Advice]
    batches: int
    seconds: float
    first_batch_seconds: float
    _explanation: str
    _slices: list[Slice]

    def save_trace(self, path: AnyPath) -> None:
        """Writes what each thread did and when, as JSON that Perfetto opens."""
        with atomic_write(path) as file:
            file.write(json.dumps(trace_events(self._slices)).encode())

    def __repr__(self) -> str:
        rows = [(*_cells(row, "  "), "<- bottleneck" if row is self.bottleneck else "") for row in self.stages]
        lines = [*_wrapped(self._summary()), "", *table([(*_HEADINGS, ""), *rows], right=range(1, 5)), ""]
        lines += _wrapped(self._verdict())
        for advice in self.advice:
            lines += _wrapped(advice.text, "- ")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = "".join(_html_row("td", _cells(row, "\N{EM SPACE}"), bold=row is self.bottleneck) for row in self.stages)
        advice = "".join(f"<li>{escape(advice.text)}</li>" for advice in self.advice)
        # The classes keep MathJax from reading dollar signs in names as formulas.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._summary())}</p>'
            f"<table><thead>{_html_row('th', _HEADINGS, bold=True)}</thead><tbody>{rows}</tbody></table>"
            f"<p>{escape(self._verdict())}</p><ul>{advice}</ul></div>"
        )

    def _summary(self) -> str:
        text = f"{counted(self.batches, 'batch')} in {duration(self.seconds)}"
        if self.batches < 2:
            return f"{text}."
        each = (self.seconds - self.first_batch_seconds) / (self.batches - 1)
        text += f": {duration(self.first_batch_seconds)} for the first, then {duration(each)} each."
        if self.seconds < _SHORT_RUN:
            return f"{text} That is too short a run to be sure of the shares, so profile more batches."
        if self.first_batch_seconds > self.seconds / 2:
            return f"{text} Starting up took most of the time, so profile more batches to see the steady state."
        return f"{text} With prefetch, a training step longer than that does not wait."

    def _verdict(self) -> str:
        return f"Bottleneck: {self.bottleneck.label}. {self._explanation}"


def _cells(row: StageProfile, indent: str) -> tuple[str, ...]:
    rate = figure(row.rate) if row.elements else "-"
    return (indent * row.depth + row.label, f"{row.elements:,}", duration(row.seconds), rate, f"{row.share:.0%}")


def _wrapped(text: str, bullet: str = "") -> list[str]:
    hanging = " " * len(bullet)
    return textwrap.wrap(printable(text), _WIDTH, initial_indent=bullet, subsequent_indent=hanging)


def _html_row(tag: str, cells: tuple[str, ...], *, bold: bool) -> str:
    columns = "".join(
        f'<{tag} style="text-align:{"right" if number else "left"}">{escape(cell)}</{tag}>'
        for number, cell in enumerate(cells)
    )
    return f'<tr style="font-weight:{"bold" if bold else "normal"}">{columns}</tr>'
