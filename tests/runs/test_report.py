"""`kernopt report`."""

import base64
import html.parser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from simulated import add

from pytest_kernopt.cli.main import main
from pytest_kernopt.profiling.diagnosis.diagnose import diagnose_all
from pytest_kernopt.profiling.ncu.report import read_report

MARKUP = '</pre><script>alert("$x^$")</script>{{7*7}}分块'
# On a new machine, matplotlib starts a process to list the fonts.
draws = pytest.mark.slow


class Page(html.parser.HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        assert main(["report", str(folder)]) == 0
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def charts(self):
        """The text in each."""
        images = (each.partition("base64,")[2] for each in self.links if each[0] != "#")
        return ["".join(ElementTree.fromstring(base64.b64decode(i)).itertext()) for i in images]


@draws
def test_the_page_is_whole_in_itself_and_users_text_stays_text(tmp_path):
    kernels = diagnose_all(
        read_report(Path(__file__).parents[1] / "data/planted_cuda.csv", None), None
    )
    profile = [next(each for each in kernels if each.bottleneck == "compute_bound")]
    names = (MARKUP, "b")
    add(tmp_path, 100, 100, names=names, profile=profile)
    add(tmp_path, 1, 1, names=names, fault="wrong_result", source=f"# failed {MARKUP}")
    last = add(tmp_path, 20, 110, names=names, tags=MARKUP, source=f"# {MARKUP}", profile=profile)
    page = Page(last.run.folder)
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for text in ("The best version is iteration 2", f"+# {MARKUP}", "-# 100 100", "compute_bound"):
        assert text in page.text
    latency, speedups, roofline = page.charts()
    assert "rejected" in latency
    assert MARKUP in speedups
    assert "x, slower" in speedups
    assert "iteration 2, the best" in roofline


@draws
def test_a_run_with_no_time_and_a_damaged_iteration(tmp_path, capsys):
    add(tmp_path, 1, fault="crashed")
    folder = add(tmp_path, 2, fault="hung").run.folder
    (folder / "iter_v0/benchmark_result.json").write_text("{")
    page = Page(folder)
    assert "There is no best version" in page.text
    assert "is damaged" in page.text
    assert "is damaged" in capsys.readouterr().err
    assert page.charts() == []


@pytest.mark.parametrize(
    ("arguments", "message"), [(["."], "has no run_manifest"), (["run", "-o", "k.py"], ".html")]
)
def test_what_it_refuses(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    add(tmp_path, 1, run_dir=tmp_path / "run")
    assert main(["report", *arguments]) == 4
    assert message in capsys.readouterr().err
