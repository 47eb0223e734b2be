"""Writes a session's comparison to the files of `--kernopt-csv` and `--kernopt-plot`."""

from collections.abc import Iterator

import pytest

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.plugin.configuration import display_path, settings_of
from pytest_kernopt.plugin.results import SessionResults
from pytest_kernopt.runs.comparison.curves import MOST_PANELS, panels_of
from pytest_kernopt.runs.comparison.table import as_csv


def write_files(config: pytest.Config, results: SessionResults) -> Iterator[str]:
    """Write the files that are asked for, and yield a line for the summary on each."""
    settings = settings_of(config)
    if not (wanted := list(filter(None, (settings.csv, settings.plot)))):
        return
    cases = results.compared_cases()
    for path in wanted:
        shown = display_path(config, path)
        if not cases:
            yield f"NOT WRITTEN: {shown}, as no case was timed"
            continue
        if path == settings.csv:
            content = as_csv(cases).encode()
        else:
            from pytest_kernopt.runs.comparison import plot

            figure = plot.draw(cases, " and ".join(results.device_names()))
            content = plot.to_bytes(figure, path.suffix[1:].lower())
            if (count := len(panels_of(cases))) > MOST_PANELS:
                yield f"note: the plot has the first {MOST_PANELS} of {count} panels; use -k"
        try:
            files.write_bytes(path, content)
        except (SetupError, OSError) as error:
            results.setup_failed = True
            yield f"NOT WRITTEN: {shown}: {error}"
        else:
            yield f"wrote {shown}"
