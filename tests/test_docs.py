"""The manual's commands, snippets, links and options. The examples' are in test_examples.py."""

import lzma
import re
import shlex
import shutil
from pathlib import Path

# pytester forgets what a test imports, and matplotlib does not bear a second import.
import matplotlib.figure  # noqa: F401
import pytest

from pytest_kernopt.cli.main import main
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.runs.tuning.knobs import Tunable

pytestmark = pytest.mark.no_worker

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", *ROOT.glob("examples/*/README.md")]
# They need a network, another host, a person or a profiled run, or would run these tests again.
NOT_RUN = re.compile(r"^scripts/|^\$EDITOR|ssh=| --web| --agent |docs --run-dir")
# These take a GPU.
LEFT_OUT = ("--ncu", "--require-gpu")
QUICK = ("--kernopt-warmup=0", "--kernopt-repeat=21")

SLEEPS = """
    import time
    PAUSE = {}  # tune: 0.001
    def custom_kernel(data): return time.sleep(PAUSE) or 2 * data
"""
MODEL = """
    import torch
    batch_size, dim = 4, 8
    class Model{}(torch.nn.Module):
        def forward(self, x): return x.relu()
    def get_inputs(): return [torch.randn(batch_size, dim)]
    def get_init_inputs(): return []
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if not NOT_RUN.search(line)]


def furnish(project, page):
    """The files that the pages name."""
    report = lzma.decompress((ROOT / "tests/data/transpose.ncu-rep.xz").read_bytes())
    for name in ("any", "full", "before", "after"):
        (project.path / f"{name}.ncu-rep").write_bytes(report)
    shutil.copy(ROOT / "tests/data/planted_triton.csv", project.path / "export.csv")
    project.write("old/global_strategy_memory.json", '{"version": 1, "scopes": {}}')
    if page == "docs/problems.md":
        project.write("my_relu.py", MODEL.format("New"))
        project.write("KernelBench/level1/19_ReLU.py", MODEL.format(""))
    elif page == "docs/cuda.md":
        kernel = "__global__ void multiply(const float*, const float*, float*, int, int, int) {}"
        project.write("gemm.cu", f"{kernel}\nint blocks, threads;\n{blocks(page, 'cpp')[0]}")
        project.write("ref.py", f"import torch\n{blocks(page, 'python')[0]}")
    elif page == "docs/training.md":
        project.example("rmsnorm").write("task.yml", "tests: [{rows: 1, columns: 8}]")
    elif page == "docs/command.md":
        project.example("gemm")
    elif page != "README.md":
        add_problem(project)
    if page == "docs/gate.md":  # Long enough that a busy machine leaves it a verdict.
        project.write("conv.py", SLEEPS.format(0.02))


def add_problem(project):
    project.doubling().write("task.yml", "benchmarks: [{rows: 2, columns: 2, seed: 1}]")
    for number, name in enumerate(("conv", "conv_2", "a", "b", "kernel", "v1", "v2", "v3"), 8):
        project.write(f"{name}.py", SLEEPS.format(number / 4000))
    marked = '@pytest.mark.kernel("conv.py")\ndef test_conv(kernel): kernel.benchmark()'
    project.write("test_conv.py", f"import pytest\n{marked}")


@pytest.mark.parametrize("page", [str(each.relative_to(ROOT)) for each in MANUAL if commands(each)])
def test_the_commands(project, page):
    furnish(project, page)
    # The commands are the subject here, and the checks' repeated calls would be most of the time.
    project.write("pytest.ini", "[pytest]\nkernopt_checks_off = state, timed, decoys, values")
    on_a_cpu = (tuple(word for word in each if word not in LEFT_OUT) for each in commands(page))
    for program, *arguments in dict.fromkeys(on_a_cpu):
        if arguments[0] == "optimize":  # In the interpreter, `init`'s kernel is not timed.
            add_problem(project)
            arguments.append("--max-iterations=2")
        project.has_worker = "--kernopt-baseline=git:origin/main" in arguments
        if project.has_worker:
            project.commit(branch="origin/main")
        if arguments[0] == "memory" and not project.runs():
            for tags in ("wider_loads", "split_k,atomics"):
                project.run("--kernel=a.py", "--kernopt-new-run", f"--kernopt-tags={tags}")
        if program == "pytest":
            assert project.run(*arguments, *QUICK).ret == 0, arguments
        elif arguments[0] == "doctor":  # It patches Triton, which must not outlast this test.
            assert project.kernopt(*arguments).ret == 0, arguments
        else:
            assert (program, main(arguments)) == ("kernopt", 0), arguments


def test_the_snippets(project):
    project.example("sum")
    (project.path / "test_sum.py").write_text(blocks("README.md", "python")[0])
    in_place = "import torch\n" + blocks("docs/problems.md", "python")[0]
    for name in ("softmax.py", "its_reference.py"):
        project.write(f"rows/{name}", in_place)
    project.write(
        "test_snippets.py",
        f"""
        import numpy, pytest, torch

        @pytest.mark.kernel("rows/softmax.py", ref="rows/its_reference.py")
        @pytest.mark.shapes(M=3, N=5)
        def test_in_place(kernel): kernel.check()

        def padding_mask(lengths): return torch.arange(12) >= lengths[:, None]
        def padded(x, lengths): return (2 * x,)
        def paired(data): return 2 * data[0]
        def inputs(): return torch.rand(2, 12), torch.tensor([3, 12])

        @pytest.mark.parametrize("line", {blocks("docs/checks.md", "python")[0].splitlines()})
        def test_declaring(kernopt, line):
            kernel = kernopt.case(paired, paired, inputs=lambda: [inputs()])
            if "lengths" in line:
                kernel = kernopt.case(padded, padded, inputs=inputs)
            eval(line)
        """,
    )
    result = project.run("-k", "not size100000")
    # The README's first test reads a time, which the interpreter does not give.
    result.assert_outcomes(passed=6, skipped=1)


def test_the_pages_that_hold_whole_tests(project):
    for page in ("comparisons", "training"):
        project.write(f"test_{page}.py", blocks(f"docs/{page}.md", "python")[0])
    result = project.run("--kernopt-strict")
    result.assert_outcomes(passed=3)
    result.stdout.no_fnmatch_line("FRAGILE*")


def test_the_tuners_marks_are_found(project):
    for language, name, marks in (("python", "k.py", 1), ("cuda", "k.cu", 2)):
        path = project.write(name, blocks("docs/optimize.md", language)[0])
        assert len(Tunable(read_sources(path)).knobs) == marks


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda each: str(each.relative_to(ROOT)))
def test_links_and_scripts_are_there(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)]+)\)", re.sub(r"(?s)```.*?```", "", text)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    named = re.findall(r"\b(?:benchmarks|tests|scripts)/[\w/]+(?:\.py)?", text)
    assert [each for each in named if not (ROOT / each).exists()] == []


def test_the_options_page_has_every_option_and_no_page_has_another(pytester):
    option = r"--kernopt-[a-z]+(?:-[a-z]+)*"
    offered = set(re.findall(rf"^  ({option})", pytester.runpytest("--help").stdout.str(), re.M))
    assert set(re.findall(option, (ROOT / "docs/options.md").read_text())) == offered
    assert {each for page in PAGES for each in re.findall(option, page.read_text())} == offered
