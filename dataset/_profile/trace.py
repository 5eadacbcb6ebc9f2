"""A recording in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from feedline._profile.recording import Span


class Slice(NamedTuple):
    """A span that keeps neither a plan nor a thread alive. Times are nanoseconds from the start of the profile."""

    track: str
    name: str
    kind: str
    start: int
    stop: int
    elements: int


def slices_of(spans: list[Span], began: float) -> list[Slice]:
    """A track for each thread. Workers' tasks overlap, so each goes on the first of its stage's tracks that is free."""
    tracks: dict[object, str] = {}
    busy_until: defaultdict[object, list[float]] = defaultdict(list)
    labels = {meter: meter.label for meter in {span.meter for span in spans}}
    slices = []
    for meter, kind, thread, start, seconds, elements in sorted(spans, key=lambda span: (span.start, -span.seconds)):
        if thread is None:
            lanes = busy_until[meter]
            lane = next((number for number, end in enumerate(lanes) if end <= start), len(lanes))
            lanes[lane : lane + 1] = [start + seconds]
            track = tracks.setdefault((meter, lane), f"{len(tracks) + 1}: worker of {labels[meter]}")
        else:
            track = tracks.setdefault(thread, f"{len(tracks) + 1}: {thread.name}")
        name = labels[meter] if kind in ("work", "task") else f"{labels[meter]}: {kind}"
        times = round((start - began) * 1e9), round((start + seconds - began) * 1e9)
        slices.append(Slice(track, name, kind, *times, elements))
    return slices


def trace_events(slices: list[Slice]) -> dict[str, Any]:
    tracks = {track: number for number, track in enumerate(dict.fromkeys(piece.track for piece in slices), 1)}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "feedline"}}]
    events += [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": track}}
        for track, number in tracks.items()
    ]
    events += [
        {
            "ph": "X",
            "name": piece.name,
            "cat": piece.kind,
            "pid": 1,
            "tid": tracks[piece.track],
            "ts": piece.start / 1000,
            "dur": (piece.stop - piece.start) / 1000,
            "args": {"elements": piece.elements} if piece.kind == "work" else {},
        }
        for piece in slices
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
