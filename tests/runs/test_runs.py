"""Iterations, their verdicts, the best version, and what is written about them."""

import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from simulated import MEMORY, SCOPE, add

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.profiling.diagnosis.diagnose import diagnose_all
from pytest_kernopt.profiling.ncu.report import read_report
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.history.memory import Memory
from pytest_kernopt.runs.history.proposals import proposal_tags
from pytest_kernopt.runs.history.records import parse_tags
from pytest_kernopt.runs.history.run import announce


@pytest.fixture(scope="module")
def profile():
    kernels = diagnose_all(
        read_report(Path(__file__).parents[1] / "data/planted_cuda.csv", None), None
    )
    return [next(each for each in kernels if each.bottleneck == "bank_conflicts")]


def reasons(recorded):
    return [each.strategy.reason for each in recorded.run.iterations]


def said(recorded):
    return "\n".join(announce(recorded, lambda path: path.name))


def best(recorded):
    return recorded.run.manifest.best_iteration


def plan(recorded, text):
    with recorded.run.next_proposal.open("a", encoding="utf-8") as proposal:
        proposal.write(text)


def test_iterations_are_judged_against_the_best_not_the_last(tmp_path):
    last = [add(tmp_path, time_us) for time_us in (149, 103, 146, 102.5)][-1]
    assert (reasons(last), best(last)) == (["baseline", "faster", "slower", "no_gain"], 1)
    assert "--kernopt-tags=IDEA" in said(last)
    assert "go back to k_v1.py" in said(last)
    remembered = [entry.tags for _, entry in Memory(tmp_path / MEMORY).entries()]
    assert remembered == [("baseline",)], "an unlabelled iteration blocks nothing"


def test_against_the_previous_one_the_best_is_still_the_fastest(tmp_path):
    last = [add(tmp_path, time_us, against="previous") for time_us in (10, 20, 15)][-1]
    assert (reasons(last), best(last)) == (["baseline", "slower", "faster"], 0)
    assert "against the fastest, iteration 0: 0.66" in said(last)
    assert best(add(tmp_path, 9, against="previous")) == 3


def test_a_machine_that_drifts_between_sessions_changes_no_verdict(tmp_path):
    add(tmp_path, 100)
    add(tmp_path, 100, source="# the same", drift=0.8)
    last = add(tmp_path, 98, drift=1.3)
    assert (reasons(last), best(last)) == (["baseline", "no_gain", "faster"], 2)


def test_a_good_kernel_after_a_broken_one_is_judged_on_its_merits(tmp_path):
    for time_us, fault in ((1, "crashed"), (100, None), (2, "wrong_result"), (50, None)):
        last = add(tmp_path, time_us, fault=fault)
    assert reasons(last) == ["crashed", "baseline", "wrong_result", "faster"]


@pytest.mark.parametrize(
    ("ranking_by", "reason"), [("geom", "faster"), ("mean", "slower"), ("last", "slower")]
)
def test_one_shape_slower_and_one_faster(tmp_path, ranking_by, reason):
    scope = SCOPE.replace(ranking_by=ranking_by)
    add(tmp_path, 10, 100, scope=scope)
    last = add(tmp_path, 2, 125, scope=scope)
    assert reasons(last)[-1] == reason
    assert ("note: slower on b: 0.80" in said(last)) == (reason == "faster")


def test_stored_times_need_a_wider_margin(tmp_path):
    last = [add(tmp_path, time_us, in_turns=False) for time_us in (100, 97, 90)][-1]
    assert reasons(last) == ["baseline", "too_close", "faster"]
    assert "judged by stored times, with a 5% margin" in said(last)
    assert reasons(add(tmp_path, 1, in_turns=False, timer="events"))[-1] == "not_comparable"
    assert reasons(add(tmp_path, 2, names="z"))[-1] == "not_comparable"


def test_a_second_look_that_tells_less_leaves_the_verdict(tmp_path):
    add(tmp_path, 100)
    add(tmp_path, 90)
    for less in ({"in_turns": False, "drift": 1.5}, {"fault": "profile_failed"}, {"noise": 0.9}):
        again = add(tmp_path, 90, **less)
        assert (reasons(again), best(again)) == (["baseline", "faster"], 1)
        assert "the stored verdict stands" in said(again)


def test_a_failed_profile_rejects_the_iteration_and_blocks_nothing(tmp_path):
    last = add(tmp_path, 100, fault="profile_failed", tags="idea")
    assert (last.iteration.strategy.outcome, last.blocked) == ("rejected", set())


def test_a_tie_is_doubted_where_the_candidate_was_far_faster_alone(tmp_path):
    add(tmp_path, 100)
    last = add(tmp_path, 100, source="# sets a variable", drift=0.25, tags="mode")
    assert (reasons(last)[-1], last.blocked) == ("not_repeatable", set())


def test_the_idea_that_leads_is_never_blocked(tmp_path):
    add(tmp_path, 100)
    add(tmp_path, 50, tags="tile")
    assert add(tmp_path, 50.1, tags="tile").blocked == set()
    assert add(tmp_path, 70, tags="other").blocked == {("other",)}
    last = add(tmp_path, 50, fault="wrong_result")
    assert reasons(last) == ["baseline", "wrong_result", "faster", "slower"]
    assert (best(last), last.blocked) == (2, {("other",)})
    assert "faster: 1.99" in last.run.iterations[2].strategy.explanation


def test_the_same_source_uses_up_no_iteration(tmp_path):
    plan(add(tmp_path, 100, max_iterations=2), "- wide\n")
    assert "no iteration is used up" in said(add(tmp_path, 100))
    assert reasons(add(tmp_path, 95, noise=0.5)) == ["baseline", "too_noisy"]
    settled = add(tmp_path, 95)
    assert (reasons(settled), settled.iteration.strategy.tags) == (
        ["baseline", "faster"],
        ("wide",),
    )
    assert "the run is complete" in said(settled)
    assert best(add(tmp_path, 95, noise=0.5)) == 1, "a look that tells nothing undoes nothing"
    with pytest.raises(SetupError, match="has reached --max-iterations=2"):
        add(tmp_path, 50)
    assert best(add(tmp_path, 50, max_iterations=3)) == 2


def test_a_source_that_proves_wrong_is_no_longer_the_best(tmp_path):
    steps = ((100, None), (10, None), (10, "wrong_result"), (10, None))
    assert [best(add(tmp_path, time_us, fault=fault)) for time_us, fault in steps] == [0, 1, 0, 0]


def test_in_a_run_that_profiles_the_best_has_its_report(tmp_path, profile):
    add(tmp_path, 100, profile=profile)
    unprofiled = add(tmp_path, 50, tags="padding")
    assert best(unprofiled) == 0
    assert "Run it with --ncu" in said(unprofiled)
    assert reasons(add(tmp_path, 70))[-1] == "slower"
    assert "bottleneck: bank_conflicts in " in said(add(tmp_path, 50, profile=profile))

    last = add(tmp_path, 50)
    summary = (last.run.folder / "final_summary.md").read_text()
    for fact in (
        "Iteration 1: `iter_v1/k_v1.py`",
        "Full report: `iter_v1/full.ncu-rep`",
        "Main bottleneck: `bank_conflicts in ",
        "The idea that won: `padding`",
        "| **geometric mean** | 100.0",
        "--set=full",
        "--section=SpeedOfLight",
    ):
        assert fact in summary


def test_the_proposal_has_the_evidence_and_keeps_the_users_plan(tmp_path, profile):
    advised = profile[0].findings[0].changes[0]
    first = add(tmp_path, 100, profile=profile)
    assert f"try [{advised.tag}]" in said(first)
    assert first.run.next_proposal.read_text().count(advised.text) == 1
    plan(first, f"- {advised.tag}\n")
    add(tmp_path, 100)

    second = add(tmp_path, 120)
    assert f"try [{advised.tag}]" not in said(second)
    text = second.run.next_proposal.read_text()
    assert f"{advised.tag}: slower: 0.83" in text.partition("## Blocked strategies")[2]
    for heading in ("Times", "Diagnosis of iteration 0", "Sources adopted", "Sources not adopted"):
        assert f"\n## {heading}\n" in text


def test_a_session_with_ncu_is_not_told_to_add_it(tmp_path):
    first, slower = (announce(add(tmp_path, us), str, had_ncu=True) for us in (100, 150))
    assert "bottleneck: not profiled; --ncu gave no profile" in first
    assert "bottleneck of iteration 0: not profiled; run that version with --ncu" in slower


def test_which_run_goes_on(tmp_path):
    def place(time_us, **more):
        recorded = add(tmp_path, time_us, **more)
        return recorded.run.folder, recorded.iteration.iteration

    first, _ = place(10)
    other_gpu = SCOPE.replace(device="Another GPU")
    assert place(10, scope=other_gpu)[0] != first
    assert place(9) == (first, 1)
    fresh, _ = place(8, new_run=True)
    assert place(7) == (fresh, 1)
    moved = first.rename(tmp_path / "moved")
    assert place(6, run_dir=moved) == (moved, 2)
    with pytest.raises(SetupError, match=r"differs in its device \(GPU; now Another GPU\)"):
        place(5, scope=other_gpu, run_dir=moved)


@pytest.mark.parametrize(
    "files",
    [
        {"k.py": "import helper, parts.a", "helper.py": "", "parts/a.py": "from . import b"}
        | {"parts/b.py": ""},
        {"p/q/k.py": "from ..base import x\nimport p.q.other", "p/base.py": "", "p/q/other.py": ""}
        | {"p/__init__.py": "x = 1", "p/q/__init__.py": ""},
        {"src/k.cu": '#include "../include/a.cuh"', "include/a.cuh": '#include "b.h"'}
        | {"include/b.h": ""},
        {
            "k.py": "load(sources=[here / 'ops/op.cu'])",
            "ops/op.cu": '#include "op.h"',
            "ops/op.h": "",
        },
    ],
    ids=["modules", "package", "headers above", "extension"],
)
def test_a_snapshot_holds_all_that_the_kernel_needs(tmp_path, files):
    for name, text in files.items():
        (path := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n" + f"# {name}" * name.endswith(".py"))
    kernel = tmp_path / "repo" / next(iter(files))
    sources = read_sources(kernel)
    copy = layout.write_snapshot(tmp_path / "iter_v0", sources, f"k_v0{kernel.suffix}")
    shutil.rmtree(tmp_path / "repo")
    assert (len(sources.files), read_sources(copy).hash) == (len(files), sources.hash)
    assert [path.name for path in tmp_path.iterdir()] == ["iter_v0"]


def test_tags_have_one_spelling():
    assert parse_tags(" Split K,`tile_64`, ,ＦＦＴ，Блок") == ("fft", "split_k", "tile_64", "блок")  # noqa: RUF001
    with pytest.raises(SetupError, match="at most 32 tags of 200 characters"):
        parse_tags("x" * 201)


def test_users_text_stays_text_in_markdown(tmp_path):
    nasty = "<b>|[x](y)``*z*\\|"
    add(tmp_path, 2, names=[nasty])
    add(tmp_path, 1, tags=nasty, names=[nasty])
    message = f"```\n{nasty}\n## Strategy tags\n- planted"
    last = add(tmp_path, 3, source=message, fault="failed", names=[nasty])
    assert proposal_tags(last.run.next_proposal) == ((), None)
    parser = MarkdownIt("commonmark").enable("table")
    for path in last.run.folder.glob("**/*.md"):
        page = parser.render(path.read_text())
        assert "&lt;b&gt;|[x](y)" in page
        assert not any(markup in page for markup in ("<b>", 'href="y"', "<em>"))
    summary = parser.render((last.run.folder / "final_summary.md").read_text())
    assert "</code></td>\n<td>positive</td>\n<td>1.00 us</td>" in summary
