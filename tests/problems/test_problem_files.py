"""task.yml, shapes and sources."""

import random

import pytest
import yaml

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.plugin import kernel_files
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.problem import read_task


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_task_reads_the_same_however_it_is_saved(tmp_path, encoding):
    text = (
        '# размер 🚀\ntests:\n  - {"size": 1e6, n: 1_000, case: dense, bias: false, m: [1, "2"]}\n'
    )
    (path := tmp_path / "task.yml").write_text(text, encoding=encoding, newline="\r\n")
    (shape,) = read_task(path).tests
    assert repr(shape) == repr(dict(size=10**6, n=1000, case="dense", bias=False, m=[1, 2]))  # noqa: C408


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists no shapes"),
        (b"tests: [\n", "line 2"),
        (b"tests: {size: 1}", "`tests` must be a list"),
        (
            b"benchmarks:\n- {size: 1}\n- {size:2}",
            "entry 2 of `benchmarks`.*space after each colon",
        ),
        (b"tests:\n- &a {size: [*a]}", "entry 1"),
        (b"tests: \xff\x00\x81", "Save it as UTF-8"),
        (b"#" * (2 << 20), "over the limit of 1 MiB"),
        (b"tests: [{n: 1}]\nmulti_gpu: true", "is a multi-GPU task"),
        (b"tests: [{n: 1}]\nlang: cu\nfiles: [1]", "only tasks with `lang: py`"),
        (b"tests: [{n: 1}]\nfiles: [utils.py]", "`files` must be a list of lines"),
        (b"tests: [{n: 1}]\nfiles: [{name: u.py, source: ../gone.py}]", "gone.py does not exist"),
        (b"tests: [{n: 1}]\ntest_timeout: soon", "`test_timeout` must be a number"),
        (b"tests: [{n: 1}]\nranking_by: [best]", "`ranking_by` must be one of"),
    ],
    ids=range(13),
)
def test_a_bad_task_is_refused_by_name(tmp_path, content, message):
    (path := tmp_path / "task.yml").write_bytes(content)
    with pytest.raises(SetupError, match=f"task.yml.*{message}"):
        read_task(path)


def test_a_mangled_task_is_read_or_refused_but_never_crashes(tmp_path):
    rng, path = random.Random(0), tmp_path / "task.yml"
    task = {"tests": [{"size": 1, "m": [1, 2]}], "benchmarks": [{"size": 2}], "test_timeout": 5}
    task.update(files=[{"name": "a.py", "source": "task.yml"}], ranking_by="mean", lang="py")
    clean = yaml.dump(task).encode()
    outcomes = set()
    for _ in range(500):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 4)):
            content[rng.randrange(len(content))] = rng.choice(b"{}[]:,-&*!|>'\"\n\t e0\xff")
        path.write_bytes(content)
        try:
            outcomes.add(type(read_task(path)).__name__)
        except SetupError:
            outcomes.add("refused")
    assert outcomes == {"Task", "refused"}


def test_numbers_survive_their_spellings():
    rng = random.Random(0)
    for _ in range(300):
        whole, fraction = rng.randrange(-(10**18), 10**18), rng.uniform(-9, 9)
        assert shapes.parse_number(str(whole)) == shapes.parse_number(f"{whole:_}") == whole
        assert shapes.parse_number(repr(fraction)) == fraction
    parsed = [
        shapes.parse_number(text) for text in ("1.5e3", "2.0", "1e-3", "e5", "1,000", ".5", ".")
    ]
    assert repr(parsed) == repr([1500, 2.0, 0.001, "e5", "1,000", 0.5, "."])


def test_labels_show_the_seed_only_where_it_tells_shapes_apart():
    listed = [{"n": 1, "seed": 1}, {"n": 1, "seed": 2}, {"d2": 3, "m": [1, 2], "seed": 3}, {}]
    assert shapes.labels(listed) == ["n1-seed1", "n1-seed2", "d2_3-m1x2", "default"]


def test_sources_follow_local_imports_and_hash_alike_under_any_name(tmp_path):
    (tmp_path / "a.py").write_bytes(b"import helper, os\n")
    (tmp_path / "b.py").write_bytes(b"\xef\xbb\xbfimport helper, os\r\n")
    (tmp_path / "helper.py").write_text("def f():\n    from deep import x")
    (tmp_path / "deep.py").write_text("import helper, triton.language")
    before = read_sources(tmp_path / "a.py")
    assert list(before.files) == ["a.py", "helper.py", "deep.py"]
    assert "triton" in before.imports
    assert before.hash == read_sources(tmp_path / "b.py").hash
    (tmp_path / "deep.py").write_text("x = 1")
    assert before.hash != read_sources(tmp_path / "a.py").hash


def test_nothing_after_the_separator_is_rewritten():
    args = kernel_files.expand_options(["--ref", "r.py", "--M", "4", "--", "--seed=1", "--N=2"])
    assert kernel_files.expand_dimensions(args, ["--M", "--N=2"]) == [
        *("--kernopt-ref", "r.py", "--kernopt-dim=M=4", "--", "--seed=1", "--N=2")
    ]
