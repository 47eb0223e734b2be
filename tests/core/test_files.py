"""Reading text, and what is said of a damaged record."""

import codecs
import json
import random

import pytest
from simulated import MEMORY, add

from pytest_kernopt import SetupError
from pytest_kernopt.core import cpp_text, files
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import Memory

MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}


@pytest.mark.parametrize("encoding", MARKS)
def test_text_is_read_by_its_byte_order_mark(tmp_path, encoding):
    content = MARKS[encoding] + "größe 能\n".encode(encoding)
    (tmp_path / "file").write_bytes(content)
    assert files.read_text(tmp_path / "file", 100) == "größe 能\n"
    assert cpp_text.as_utf8(content) == "größe 能\n".encode()


def test_a_source_in_any_other_encoding_keeps_its_bytes():
    rng = random.Random(0)
    for _ in range(300):
        content = b"/" + bytes(rng.choices([*range(32, 92), *range(93, 256), 10], k=20))
        assert cpp_text.as_utf8(content) == content


def test_utf16_that_is_cut_short_gets_a_message():
    with pytest.raises(SetupError, match="UTF-16"):
        cpp_text.as_utf8("a\n".encode("utf-16")[:-1])


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        (lambda data: data["title"].pop("shapes"), ["`shapes`", "$.title"]),
        (lambda data: data["title"].update(shape=""), ["`shape`", "$.title"]),
        (lambda data: data["iterations"][1].update(median_us="3"), ["$.iterations[1].median_us"]),
        (
            lambda data: data["iterations"][1]["strategy"].update(outcome="good"),
            ["'good'", "$.iterations[1].strategy.outcome"],
        ),
        (
            lambda data: data["iterations"][1]["comparisons"][0]["speedup"].update(low=-1),
            ["$.iterations[1].comparisons[0].speedup"],
        ),
    ],
)
def test_a_damaged_manifest_names_the_key_and_the_entry(tmp_path, change, facts):
    add(tmp_path, 100)
    folder = add(tmp_path, 50).run.folder
    edit(folder / "run_manifest.json", change)
    with pytest.raises(SetupError, match=r"run_manifest\.json") as raised:
        StoredRun.read(folder)
    assert [fact for fact in facts if fact not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        (lambda entry: entry.pop("outcome"), ["`outcome`", "$.scopes[0].entries[1]"]),
        (lambda entry: entry["evidence"][0].pop("run"), ["`run`", "tiles", "$.evidence[0]"]),
    ],
)
def test_a_damaged_memory_names_the_key_and_the_entry(tmp_path, change, facts):
    add(tmp_path, 100)
    add(tmp_path, 50, tags="tiles")
    edit(tmp_path / MEMORY, lambda data: change(data["scopes"][0]["entries"][1]))
    with pytest.raises(SetupError) as raised:
        list(Memory(tmp_path / MEMORY).entries())
    assert [fact for fact in facts if fact not in str(raised.value)] == []


@pytest.mark.parametrize("word", ["能", "可能", "機能", "表"])
def test_a_shift_jis_comment_does_not_swallow_the_next_line(word):
    content = f"// {word}\nint x;\n".encode("shift_jis")
    assert "int x;" in cpp_text.code_of(content)
    assert cpp_text.would_be_misread(content)
