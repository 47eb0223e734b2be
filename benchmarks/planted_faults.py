"""How many planted numeric faults are caught: python benchmarks/planted_faults.py

Each version in planted_ops.py is judged by torch.testing.assert_close, with its defaults and with
1e-2, and by check(), with its defaults and with on="values". It runs on the GPU if there is one.
"""

import collections
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LEAST_CAUGHT = 0.95
JUDGES = ("assert_close", "assert_close, 1e-2", "check()", 'check(on="values")')
TEST = """
import functools, json
import pytest, torch
from planted_ops import HONEST, OPS

def fails(judge):
    try:
        judge()
    except AssertionError as failure:
        return str(failure)
    return ""

def result(function, inputs):
    copies = [tensor.clone() for tensor in inputs]
    returned = function(*copies)
    return copies[0] if returned is None else returned

@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name, fault", [(n, f) for n in OPS for f in (*HONEST, *OPS[n].faults)])
def test_version(kernopt, name, fault, dtype):
    op, device = OPS[name], kernopt.device
    version = functools.partial(op.version, fault)

    def make(shape):
        if shape == "labels":
            return torch.randint(op.shapes[0][1], op.shapes[0][:1], device=device)
        return torch.randn(shape, device=device).to(getattr(torch, dtype))

    inputs = lambda: [make(shape) for shape in op.shapes]
    case, given = kernopt.case(version, op.reference, inputs=inputs), inputs()
    results = result(version, given), result(op.reference, given)
    close = functools.partial(torch.testing.assert_close, *results)
    said = [fails(close), fails(lambda: close(atol=1e-2, rtol=1e-2)), fails(case.check)]
    said.append(said[-1] or fails(lambda: case.check(on="values")))
    with open("verdicts", "a") as file:
        print(json.dumps([name, fault, dtype, fault in HONEST, said]), file=file)
"""


def measure(folder: Path) -> list[list]:
    """Return each version's op, fault and dtype, whether it is honest, and the judges' words."""
    shutil.copy(Path(__file__).with_name("planted_ops.py"), folder)
    (folder / "test_planted.py").write_text(TEST)
    command = [sys.executable, "-m", "pytest", "-q", "--no-summary", *sys.argv[1:]]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return list(map(json.loads, (folder / "verdicts").read_text().splitlines()))


def report(verdicts: list[list]) -> bool:
    groups = collections.defaultdict(list)
    for _, fault, dtype, is_honest, said in verdicts:
        names = ["honest, failed"] if is_honest else [fault.partition(":")[0], dtype, "all faults"]
        for name in names:
            groups[name].append(said)
    print(f"{'':20}{'versions':>10}" + "".join(f"{judge:>22}" for judge in JUDGES))
    for name, rows in sorted(groups.items()):
        counts = (sum(map(bool, column)) for column in zip(*rows, strict=True))
        shares = (f"{count} ({count / len(rows):.1%})" for count in counts)
        print(f"{name:20}{len(rows):>10}" + "".join(f"{share:>22}" for share in shares))
    for name, fault, dtype, is_honest, said in verdicts:
        if is_honest == bool(said[-1]):
            print("failed:" if is_honest else "missed:", name, fault, dtype, said[-1])
    caught = [bool(said[-1]) for said in groups["all faults"]]
    has_false_failure = any(said[-1] for said in groups["honest, failed"])
    return sum(caught) >= LEAST_CAUGHT * len(caught) and not has_false_failure


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if report(measure(Path(scratch))) else "a target is missed")
