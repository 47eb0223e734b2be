"""Write a run, or a file of --benchmark-json, as one HTML file that works offline."""

import argparse
import json
import sys
from pathlib import Path

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.text import printable
from pytest_kernopt.runs.comparison.cases import read_benchmark_file
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.history.layout import StoredRun

_NAME = "report.html"


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", nargs="?", type=Path, help="or a .json file (default: the newest run here)")
    add("--output", "-o", type=_html, metavar="FILE", help=f"default: {_NAME} in the run's folder")


def run(options: argparse.Namespace) -> bool:
    if (folder := options.run_dir or layout.run_here()) is None:
        raise SetupError(f"there is no {layout.RUNS}/run_* in or above this folder. Name a run.")
    is_file = (
        folder.suffix.lower() == ".json" and folder.name != layout.MANIFEST and not folder.is_dir()
    )
    read = read_benchmark_file(folder) if is_file else StoredRun.read(folder.resolve())
    output: Path = options.output or (folder.with_suffix(".html") if is_file else folder / _NAME)
    try:
        from pytest_kernopt.runs import report
    except ImportError as error:
        raise SetupError(f"{error}. Run: pip install 'pytest-kernopt[report]'") from None
    if isinstance(read, StoredRun):
        page, damage = report.render(read)
    else:
        page, damage = report.render_comparison(folder.name, read), []
    files.write_text(output, page)
    for line in dict.fromkeys(damage):
        print(f"note: {printable(line)}", file=sys.stderr)
    print(json.dumps({"report": str(output)}) if options.json else f"wrote {output}")
    return True


def _html(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"it is {text}; its name must end in .html.")
    return Path(text)
