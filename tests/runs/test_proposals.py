"""Reading a proposal's strategy tags."""

import random

import pytest
from simulated import add

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.runs.history.proposals import proposal_tags


def read(folder, section, **saving):
    text = f"# Plan\n- no\n\n## strategy Tags:\n{section}\n## Later\n- no\n"
    (folder / "p.md").write_text(text, **{"encoding": "utf-8", **saving})
    return proposal_tags(folder / "p.md")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tags_are_read_however_the_file_is_saved(tmp_path, encoding):
    found = read(tmp_path, "- a\n* B\n\n1. ü", encoding=encoding, newline="\r\n")
    assert found == (("a", "b", "ü"), None)


@pytest.mark.parametrize(
    ("section", "tags"),
    [
        ("- a\n<!--\n- b\n-->", "a"),
        ("- a\n<!--\n\n- b\n\n-->", "a"),
        ("- a\n### Notes\n- b", "a"),
        ("- a: use float4, not float", "a"),
        ("- a: float4, not float", "a"),
        ("- **a**: why\n- __b__ - why\n- *c* (as it was slow)\n- [d](https://x.y)", "a b c d"),
        ("- wider\\_loads \u2014 why\n- `split_k`", "split_k wider_loads"),
        ("- [x] a\n- [X] b", "a b"),
        ("- [ ] a\n- [ ] b", "a b"),
        ("- a <!-- b -->\n- c # d\n- e // f", "a c e"),
        ("- a\n\n* * *\n\n- b\n\n---", "a b"),
        ("- a, b: why, and how", "a b"),
        ("- block: 128, warps: 4", "block:_128 warps:_4"),
        ("- tile=64*64*2\n- vec<float4>\n- split k", "split_k tile=64*64*2 vec<float4>"),
    ],
)
def test_only_the_names_become_tags(tmp_path, section, tags):
    assert read(tmp_path, section) == (tuple(tags.split()), None)


@pytest.mark.parametrize(
    ("section", "tags", "quoted"),
    [
        ("- a\n  - since b\n  - and c", ("a",), "'since b' and 1 more"),
        ("- a\n  since b", ("a",), "'since b'"),
        ("- [x] a\n- [ ] b", ("a",), "'[ ] b'"),
        ("- a\n- ~~b~~", ("a",), "'~~b~~'"),
        ("a, b", (), "'a, b'"),
        ("```\n- a\n## Strategy tags\n- b\n```", (), "'- a' and 2 more"),
        ("### Memory\n- a", (), "'Memory' and 1 more"),
        ("> - a", (), "'a'"),
    ],
)
def test_a_line_that_gives_no_tag_is_named(tmp_path, section, tags, quoted):
    found = read(tmp_path, section)
    assert found.tags == tags
    assert f"{quoted} gave no tag" in found.note


def test_any_markdown_gives_tags_or_a_clear_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    pieces = [
        *"*_`~<>[]()#:,\\-a1 ",
        "\n",
        "\n- ",
        "\n  ",
        "<!--",
        "-->",
        "[x] ",
        "\n### ",
        "x" * 201,
    ]
    for _ in range(300):
        try:
            tags = read(tmp_path, "- " + "".join(rng.choices(pieces, k=20))).tags
            outcomes.add(bool(tags))
            assert not any("<!--" in tag or " " in tag for tag in tags)
        except SetupError:
            outcomes.add("too long")
    assert outcomes == {True, False, "too long"}


def test_the_session_says_what_was_left_out(tmp_path):
    with add(tmp_path, 100).run.next_proposal.open("a") as proposal:
        proposal.write("- wider\n  - as loads are narrow\n")
    recorded = add(tmp_path, 50, tags=None)
    assert recorded.iteration.strategy.tags == ("wider",)
    assert ["'as loads are narrow' gave no tag" in line for line in recorded.warnings] == [True]
