"""Makes a problem's folder of what a program's processes have recorded."""

import array
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import yaml

from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.launch import gathered
from pytest_kernopt.capture.plan import Origin, Plan, Recorded, Target
from pytest_kernopt.capture.script import definitions_for
from pytest_kernopt.core.files import write_record, write_text
from pytest_kernopt.core.sources import read_source
from pytest_kernopt.problems.captured.calls import CALLS, SCRIPT, Capture, CapturedCall, Sample

VALUES, CANDIDATE = "values", "mine.py"
MOST_BENCHMARKS, _MOST_TESTS = 16, 4

_REFERENCE = '''"""The original. `atol`, `rtol` and `baselines` may go here too."""

{paths}{imports}
'''
_PATHS = """import sys
from pathlib import Path

sys.path[1:1] = [str(Path(__file__).resolve().parent / folder) for folder in {!r}]

"""
_FUNCTION = '''"""A candidate to start from. Put your kernel in the place of the original's call."""

{imports}


def {name}({parameters}):
    return original({arguments})
'''
_CLASS = '''"""A candidate to start from. Put your kernel in the place of the original's forward.

An instance gets the original's weights and attributes, so its __init__ is never run.
"""

{imports}


class {name}(original):
    def forward({parameters}):
        return super().forward({arguments})
'''


class Recordings(NamedTuple):
    """The kinds of call that have a sample, the most frequent first."""

    calls: list[CapturedCall]
    # This counts all calls, also those with no sample.
    total: int
    names: set[str]


def read_recordings(plan: Plan) -> Recordings:
    """Merge the processes' records. Of one kind, the first process's samples are kept."""
    first: dict[str, CapturedCall] = {}
    counts, total, names = Counter[str](), 0, set[str]()
    for path in plan.files(plans.COUNTS):
        own_counts, listing = array.array("q", path.read_bytes()), path.with_suffix(plans.SAMPLES)
        total += sum(own_counts)
        own: dict[str, CapturedCall] = {}
        for one in plans.read_lines(listing, Recorded) if listing.exists() else ():
            samples = [_in_values_folder(sample) for sample in one.call.samples]
            names.update(one.names)
            if one.key in own:
                own[one.key].samples.extend(samples)
            else:
                own[one.key] = one.call.replace(samples=samples)
                counts[one.key] += own_counts[one.slot]
        first = own | first
    calls = [
        first[key].replace(label=f"{number}-{first[key].label}", count=count)
        for number, (key, count) in enumerate(counts.most_common(), 1)
    ]
    return Recordings(calls, total, names)


def _in_values_folder(sample: Sample) -> Sample:
    return sample.replace(file=sample.file and f"{VALUES}/{sample.file}")


def write_problem(folder: Path, plan: Plan, target: Target, recordings: Recordings) -> None:
    """Write the reference, the task and a candidate, and remove the values that none needs."""
    calls, origin = recordings.calls, gathered(plan, plans.ORIGIN, Origin)[0]
    write_record(folder / CALLS, Capture(target.name, calls))
    used = {sample.file for call in calls for sample in call.samples}
    for path in (folder / VALUES).iterdir():
        if f"{VALUES}/{path.name}" not in used:
            path.unlink()
    smallest = sorted(calls, key=lambda call: call.nbytes)[:_MOST_TESTS]
    task = {
        "tests": [{"call": call.label} for call in smallest],
        # The last shape is the one that is profiled.
        "benchmarks": [{"call": call.label} for call in reversed(calls[:MOST_BENCHMARKS])],
        "ranking_by": "mean",
    }
    write_text(folder / "task.yml", yaml.safe_dump(task, sort_keys=False, default_flow_style=None))
    imports = _import_of_original(target, origin)
    paths = [os.path.relpath(os.path.realpath(path), folder.resolve()) for path in origin.paths]
    reference = _REFERENCE.format(paths=_PATHS.format(paths) if paths else "", imports=imports)
    write_text(folder / "reference.py", reference)
    write_text(folder / CANDIDATE, _candidate(target, origin, imports))
    _write_script(folder, target, origin, recordings.names)


def _import_of_original(target: Target, origin: Origin) -> str:
    if target.namespace:
        modules = dict.fromkeys(("torch", origin.module or "torch"))
        imports = "".join(f"import {module}\n" for module in modules)
        return f"{imports}\noriginal = {target.module}.{target.name}"
    module = SCRIPT if origin.module == "__main__" else origin.module
    return f"from {module} import {target.name} as original"


def _candidate(target: Target, origin: Origin, imports: str) -> str:
    if "torch." in origin.parameters and not target.namespace:
        imports = f"import torch\n{imports}"
    if "signature(original" in origin.parameters:
        imports = f"from inspect import signature\n\n{imports}"
    parameters = ", ".join(filter(None, ["self" if origin.is_class else "", origin.parameters]))
    return (_CLASS if origin.is_class else _FUNCTION).format(
        imports=imports, name=target.name, parameters=parameters, arguments=origin.arguments
    )


def _write_script(folder: Path, target: Target, origin: Origin, names: set[str]) -> None:
    """Copy what the problem needs of the program's own script, if it needs anything."""
    paths = (name.partition(":") for name in names)
    needed = {path.partition(".")[0] for module, _, path in paths if module == SCRIPT}
    if origin.module == "__main__":
        needed.add(target.name)
    if needed and origin.script:
        about = '"""What the problem needs of the program\'s script."""\n\n'
        write_text(
            folder / f"{SCRIPT}.py",
            about + definitions_for(read_source(Path(origin.script)), needed),
        )
