"""A script that prints an .ncu-rep's launches as JSON, through NVIDIA's ncu_report module.

It has its own process, as that module is native code, comes in several versions, and may crash on a
damaged file. Its arguments are the report, a pattern of metric names, the most launches to read,
and the module's folder unless it is installed.
"""

import collections
import importlib
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

_PER_INSTRUCTION = {
    "samples": "smsp__pcsamp_sample_count",
    "memory_samples": "smsp__pcsamp_warps_issue_stalled_long_scoreboard",
    "barrier_samples": "smsp__pcsamp_warps_issue_stalled_barrier",
    "sectors": "memory_l2_theoretical_sectors_global",
    "ideal_sectors": "memory_l2_theoretical_sectors_global_ideal",
    "shared_passes": "memory_l1_wavefronts_shared",
    "ideal_shared_passes": "memory_l1_wavefronts_shared_ideal",
    "instructions": "inst_executed",
    "lanes": "thread_inst_executed_true",
}
_OPCODES = {
    "local": re.compile(r"\b(LDL|STL)\b"),
    "atomic": re.compile(r"\b(ATOM[GS]?|REDG?)\b"),
    "fp64": re.compile(r"\bD(ADD|MUL|FMA|SETP)\b|\.F64\b"),
    "fma": re.compile(r"\b(FFMA|HFMA2)\b"),
}
_OPCODE = re.compile(r"\s*(?:@\S+\s+)?([A-Z][\w.]*)")
_LOAD = re.compile(r"\bLD(G|GSTS)?\b")
_LOADED = {"sectors": "loaded_sectors", "ideal_sectors": "ideal_loaded_sectors"}
_INSTRUCTION_BYTES = 16
# These are ncu's numbers for an optimisation and a warning, and for a whole kernel's estimate.
_ADVISING, _GLOBAL = (2, 3), 2
# A link's text comes first if it leads to the web, and else last.
_LINK = re.compile(r"@url:([^:@]*):[^@]*@|@(?:section|sass|source):[^@]*:([^:@]*)@")
_NOT_THE_USERS = re.compile(
    r"/triton/(experimental/gluon/)?language/|/torch/_inductor/runtime/|(?i:cuda)\S*/include/(crt/)?[^/]+$"
)

Place = tuple[str, int]
Count = tuple[str, int, float]


def _launch(action: Any, wanted: re.Pattern[str]) -> dict[str, Any]:
    names = filter(wanted.fullmatch, action.metric_names())
    values = {name: action.metric_by_name(name).value() for name in names}
    gpu = action.metric_by_name("device__attribute_display_name")
    counted = list(_instruction_counts(action))
    nvtx = action.nvtx_state()
    domains = [nvtx.domain_by_id(id) for id in nvtx.domains()] if nvtx is not None else []
    return {
        "name": action.name(),
        "values": {
            name: float(value)
            for name, value in values.items()
            if isinstance(value, (int, float)) and math.isfinite(value)
        },
        "has_nan_metrics": any(
            isinstance(one, float) and math.isnan(one) for one in values.values()
        ),
        "gpu": None if gpu is None else gpu.as_string(),
        "signature": action.name(action.NameBase_DEMANGLED),
        "ranges": " ".join(name for domain in domains for name in domain.start_end_ranges()),
        "lines": _lines(action, counted),
        "opcodes": _opcodes(action, counted),
        "rules": list(_rules(action)),
    }


def _rules(action: Any) -> Iterator[dict[str, Any]]:
    """Yield the advice of the rules that ncu applied. Old readers cannot give it."""
    for result in getattr(action, "rule_results_as_dicts", list)():
        message, estimate = result.get("rule_message", {}), result.get("speedup_estimation", {})
        if message.get("type") in _ADVISING:
            is_global = estimate.get("type") == _GLOBAL and math.isfinite(estimate["speedup"])
            yield {
                "name": result["rule_identifier"],
                "text": _LINK.sub(r"\1\2", message["message"]),
                "speedup_pct": estimate["speedup"] if is_global else None,
            }


def _opcodes(action: Any, counted: list[Count]) -> dict[str, float]:
    opcodes: dict[str, float] = collections.defaultdict(float)
    for what, address, count in counted:
        if what == "instructions" and (found := _OPCODE.match(action.sass_by_pc(address))):
            opcodes[found[1]] += count
    return opcodes


def _lines(action: Any, counted: list[Count]) -> list[dict[str, Any]]:
    addresses = {address for _, address, _ in counted}
    infos = {address: action.source_info(address) for address in addresses}
    places = {at: (info.file_name(), info.line()) for at, info in infos.items() if info is not None}
    near = near_own_lines(places)
    counts: dict[tuple[Place, Place | None], dict[str, float]] = {}
    for what, address, count in counted:
        if address in places:
            key = places[address], near.get(address)
            counts.setdefault(key, collections.defaultdict(float))[what] += count
    files = {name: text.split("\n") for name, text in action.source_files().items() if text}
    return [
        {
            "file": file,
            "line": line,
            "text": files[file][line - 1] if 0 < line <= len(files.get(file, ())) else None,
            "near": own and f"{own[0]}:{own[1]}",
            "counts": line_counts,
        }
        for ((file, line), own), line_counts in counts.items()
    ]


def near_own_lines(places: dict[int, Place]) -> dict[int, Place]:
    """Map each address inlined from Triton or the toolkit to the user's last line before it.

    This is a guess, since ncu_report does not tell who called the inlined code.
    """
    near, own = {}, None
    for address, place in sorted(places.items()):
        if not _NOT_THE_USERS.search(place[0]):
            own = place
        elif own is not None:
            near[address] = own
    return near


def _instruction_counts(action: Any) -> Iterator[Count]:
    """Yield what was counted, the instruction's address and the count."""
    for what, name in _PER_INSTRUCTION.items():
        metric = action.metric_by_name(name)
        if metric is None or not metric.has_correlation_ids():
            continue
        addresses = metric.correlation_ids()
        for index in range(metric.num_instances()):
            if not (count := metric.as_double(index)):
                continue
            address = addresses.as_uint64(index)
            if what == "barrier_samples":
                # A warp at a barrier is sampled at the instruction that follows it.
                address -= _INSTRUCTION_BYTES
            yield what, address, count
            if what in _LOADED and _LOAD.search(action.sass_by_pc(address)):
                yield _LOADED[what], address, count
            if what == "instructions":
                code = action.sass_by_pc(address)
                for kind, opcode in _OPCODES.items():
                    if opcode.search(code):
                        yield kind, address, count


def main(report: str, pattern: str, max_launches: str, *folder: str) -> None:
    sys.path[:0] = folder
    loaded = importlib.import_module("ncu_report").load_report(report)
    ranges = [loaded.range_by_idx(index) for index in range(loaded.num_ranges())]
    count = sum(span.num_actions() for span in ranges)
    launches = [
        _launch(span.action_by_idx(index), re.compile(pattern))
        for span in (ranges if count <= int(max_launches) else ())
        for index in range(span.num_actions())
    ]
    print(f"\n{json.dumps({'count': count, 'launches': launches})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
