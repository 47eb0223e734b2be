"""The plugin of a zoo's session. It notes what each specimen should get, and what it got."""

import json
from pathlib import Path

import pytest

_specimens = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "faulty(check, words): fails this check, in these words")
    config.addinivalue_line("markers", "remarked(words): passes, with these words in the summary")
    config.addinivalue_line("markers", "gpu: shows nothing on the CPU")


def pytest_collection_modifyitems(config, items):
    for item in items:
        faulty, remarked = map(item.get_closest_marker, ("faulty", "remarked"))
        needs_gpu = item.get_closest_marker("gpu") is not None
        _specimens[item.nodeid] = {
            "faulty": faulty and faulty.args,
            "remarked": remarked and remarked.args[0],
            "needs_gpu": needs_gpu,
            "outcome": "passed",
            "said": "",
            "remarks": [],
        }
        if needs_gpu and not config.getoption("zoo_on_gpu"):
            item.add_marker(pytest.mark.skip("needs a GPU"))


def pytest_addoption(parser):
    parser.addoption("--zoo-on-gpu", action="store_true", default=False)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_logreport(report):
    specimen = _specimens[report.nodeid]
    for case in getattr(report, "kernopt", {}).get("cases", ()):
        specimen["remarks"] += [*case["warnings"], *case["notes"]]
    if not report.passed and specimen["outcome"] == "passed":
        specimen.update(outcome=report.outcome, said=report.longreprtext)
    return (yield)


def pytest_terminal_summary(config):
    if not config.option.no_summary:
        Path("specimens.json").write_text(json.dumps(_specimens))
