"""How names are shortened for the terminal."""

from pytest_kernopt.core.text import short_apart

TENSOR = "cute::Tensor<cute::ViewEngine<cute::gmem_ptr<{}*>>, cute::Layout<int>>"


def test_instances_of_a_template_show_where_they_differ():
    names = [f"held<{TENSOR.format(each)}>" for each in ("float", "float4")]
    names += [f"reread<{TENSOR.format('float')}>", "x" * 50, "x" * 51, "small<1>", "small<2>"]
    assert [each[:16] for each in short_apart(names)] == [
        *("held<...float*>>", "held<...float4*>", "reread<cute::Ten"),
        *("x" * 16, "x" * 16, "small<1>", "small<2>"),
    ]


def test_several_differences_and_a_long_template():
    names = [f"{'t' * 45}<{TENSOR}, {tile}, {stages}>" for tile in (128, 256) for stages in (2, 4)]
    assert [each[17:] for each in short_apart(names)] == [
        f"...<...{tile}, {stages}>" for tile in (128, 256) for stages in (2, 4)
    ]
