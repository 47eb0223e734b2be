"""Profile the planted kernels on this GPU: python tests/planted/record.py FOLDER

The .csv and .xz files that it writes are those of tests/data. Record them again when a rule comes
to need another metric, since the exports keep only the columns that are read. conv2d.csv is what
`trimmed` makes of a full profile of examples/conv2d, with MIX_STAGES = 2, on an H200.
"""

import csv
import io
import lzma
import shutil
import subprocess
import sys
from pathlib import Path

from pytest_kernopt.profiling.ncu import metrics, tool

NCU = ("ncu", "--clock-control=none", "--force-overwrite")
FACTS = ("ID", "Process Name", "Kernel Name", metrics.GPU_NAME)
MORE = ("SourceCounters", "WarpStateStats", "MemoryWorkloadAnalysis_Tables", "WorkloadDistribution")


def trimmed(report: Path, *options: str) -> str:
    rows = list(
        csv.reader(io.StringIO(tool.export_page("ncu", report, "--page=raw", "--csv", *options)))
    )
    kept = [i for i, name in enumerate(rows[0]) if name in FACTS or metrics.WANTED.fullmatch(name)]
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([row[i] for i in kept] for row in rows)
    return text.getvalue()


def record(folder: Path) -> None:
    def run(*command: str) -> None:
        subprocess.run(command, cwd=folder, check=True)

    shutil.copytree(Path(__file__).parent, folder, dirs_exist_ok=True)
    for name in ("kernels", "transpose"):
        run("nvcc", "-O3", "-lineinfo", "-arch=native", f"{name}.cu", "-o", name)
    cuda = ("--kernel-name=regex:__", "./kernels")
    triton = ("--profile-from-start=off", sys.executable, "kernels.py")
    for name, pass_name, program, units in (
        ("cuda", "full", cuda, "auto"),
        ("triton", "full", triton, "base"),
        ("targeted", "targeted", cuda, "base"),
    ):
        run(*NCU, *tool.PASSES[pass_name], f"--export={name}", *program)
        export = trimmed(folder / f"{name}.ncu-rep", f"--print-units={units}")
        (folder / f"planted_{name}.csv").write_text(export)
    sections = (*tool.PASSES["targeted"], *(f"--section={each}" for each in MORE))
    run(
        *NCU, *sections, "--import-source=yes", "--apply-rules=no", "-o", "transpose", "./transpose"
    )
    report = folder / "transpose.ncu-rep"
    details = tool.export_page("ncu", report, "--csv")
    (folder / "transpose_details.csv").write_text(details)
    report.with_suffix(".ncu-rep.xz").write_bytes(lzma.compress(report.read_bytes()))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
