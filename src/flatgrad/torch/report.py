"""`explain`: what a compiled function has done so far, in words."""

from collections.abc import Callable
from typing import Any

from flatgrad.errors import ConfigurationError
from flatgrad.torch.session import ProgramRecord, Session

_MOST_LINES = 12


def explain(function: Callable[..., Any]) -> str:
    """The programs of a compiled function, module or `TrainStep`, what ran in PyTorch and why, and its times."""
    session: Session | None = getattr(function, "_flatgrad_session", None)
    if session is None:
        raise ConfigurationError(f"explain takes a result of compile, or a TrainStep, but got {function!r:.60}.")
    if not session.calls:
        return "It has not been called yet."
    programs = sorted(session.programs, key=lambda program: -program.calls)
    native, compiling = (sum(getattr(each, name) for each in programs) for name in ("seconds", "compile_seconds"))
    rest = max(session.seconds - native - compiling - session.dynamo_seconds, 0)
    sections = {
        "Programs": list(map(_describe, programs)) or ["none"],
        "Ran in PyTorch": [text.removeprefix("flatgrad cannot compile ") for text in session.fallbacks] or ["nothing"],
        "Python runs between programs": [f"{where}: {why}" for where, why in session.breaks.items()],
        f"Time of {session.calls:,} calls": [
            f"compiling: {_duration(session.dynamo_seconds)} in Dynamo, {_duration(compiling)} in flatgrad",
            f"native programs: {_duration(native / session.calls)} a call",
            f"guards, Python and PyTorch: {_duration(rest / session.calls)} a call",
        ],
    }
    lines = []
    for title, entries in sections.items():
        more = [f"and {len(entries) - _MOST_LINES} more"] * (len(entries) > _MOST_LINES)
        lines += [f"{title}:", *(f"  {entry}" for entry in entries[:_MOST_LINES] + more)] if entries else []
    return "\n".join(lines)


def _describe(program: ProgramRecord) -> str:
    calls = max(program.calls, 1)
    contents = f", with {' and '.join(program.contents)}" if program.contents else ""
    shapes = f", on {', '.join(map(str, program.shapes[:4]))}" if program.shapes else ""
    if program.ranges:
        shapes += f" and for sizes of {' by '.join(f'{low} to {high}' for low, high in program.ranges)}"
    elif program.why_fixed:
        shapes += f" alone ({program.why_fixed})"
    backward = f", and {_duration(program.backward_seconds / calls)} as a node of autograd" if program.is_node else ""
    return (
        f"{program.place}{shapes}{contents}: {program.instructions:,} instructions, "
        f"{program.calls:,} calls of {_duration(program.seconds / calls)}{backward}"
    )


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"
