"""Where a launch came from: its case, its language, and its lines in the candidate."""

import re
from typing import NamedTuple

from pytest_kernopt.backends.languages import language_of
from pytest_kernopt.core.sources import Sources
from pytest_kernopt.profiling.diagnosis.call import Call
from pytest_kernopt.profiling.ncu.metrics import Launch, SourceLine
from pytest_kernopt.profiling.source_map import SourceMap


class Source(NamedTuple):
    """The facts about a launch that come from outside its report."""

    case: str | None = None
    backend: str | None = None
    # nvcc compiles a copy of the candidate, under another name.
    candidate: str | None = None
    source_map: SourceMap | None = None
    call: Call | None = None


def _guess_backend(launch: Launch) -> str:
    """Return what the kernel was written in, as far as its report shows."""
    files = " ".join({line.file for line in launch.lines})
    if "/gluon/" in files:
        return "gluon"
    if re.search(r"\.py\b", files):
        code = " ".join(line.text for line in launch.lines if line.text)
        is_other = code and "/triton/" not in files and not re.search(r"\btl\.", code)
        return "python" if is_other else "triton"
    if re.search(r"\b(cutlass|cute)(::|/)", f"{launch.signature} {files}"):
        return "cutlass"
    # An export has no source. Triton's kernels have C names, so no list of parameters.
    is_from_python = re.match("python|pytest", launch.process) and "(" not in launch.signature
    return "triton" if is_from_python and not launch.is_library else "cuda"


def language_of_launch(launch: Launch, source: Source) -> str:
    source_map = source.source_map
    if source_map is not None and source_map.candidate.suffix == ".cu":
        return source.backend or _guess_backend(launch)
    sources = source_map.sources if source_map else Sources({}, frozenset())
    if launch.is_library:
        return source.backend or ("torch" if source_map else _guess_backend(launch))
    return language_of(launch.name, sources) or source.backend or _guess_backend(launch)


def with_own_lines(launch: Launch, language: str, source_map: SourceMap) -> Launch:
    """Return the launch with its source lines moved to the candidate's own files."""
    nearest = (line.near.rpartition(":") for line in launch.lines if line.near)
    texts: dict[tuple[str, int], str | None] = {
        (file, int(line)): None for file, _, line in nearest
    }
    texts |= {(line.file, line.line): line.text for line in launch.lines}
    own = source_map.own_places(launch.name, language, texts)
    nears = {f"{file}:{line}": "{}:{}".format(*place) for (file, line), place in own.items()}
    merged: dict[tuple[str, int, str | None], SourceLine] = {}
    for line in launch.lines:
        if place := own.get((line.file, line.line)):
            line = line.replace(file=str(place[0]), line=place[1], text=source_map.text_at(*place))
        line = line.replace(near=nears.get(line.near or "", line.near))
        # Several generated lines may come from one of the user's.
        if earlier := merged.get(key := (line.file, line.line, line.near)):
            names = earlier.counts.keys() | line.counts.keys()
            line = line.replace(
                counts={
                    name: earlier.counts.get(name, 0) + line.counts.get(name, 0) for name in names
                }
            )
        merged[key] = line
    return launch.replace(lines=tuple(merged.values()))
