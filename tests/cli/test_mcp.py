"""`kernopt mcp`, driven by the SDK's own client."""

import asyncio
import os
import sys

import pytest

from conftest import STEADY
from pytest_kernopt.cli.optimizer.tools import Tools
from pytest_kernopt.core.errors import SetupError

mcp = pytest.importorskip("mcp")


def test_a_client_drives_a_run(project, tmp_path_factory):
    project.doubling().write("task.yml", "benchmarks: [{rows: 2, columns: 2, seed: 1}]")
    outside = tmp_path_factory.mktemp("outside") / "kernel.py"
    outside.touch()
    (project.path / "link.py").symlink_to(outside)
    options = (*STEADY, "--kernopt-checks-off=state,values", "--benchmark-max-time=0.05")
    server = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-m", "pytest_kernopt", "mcp", *options],
        cwd=project.path,
        env=dict(os.environ),
    )

    async def drive():
        async with mcp.Client(server) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return result.content[0].text if result.is_error else result.structured_content

            names = [tool.name for tool in (await client.list_tools()).tools]
            assert names == ["evaluate", "diagnosis", "search", "history"]
            assert "Evaluate it first" in await call("history", kernel="double.py")
            assert "lies outside" in await call("evaluate", kernel="link.py")
            assert "fits no format" in await call("evaluate", kernel="reference.py")

            replies = []
            for seconds, factor, tags in ((0.008, 2, ""), (0.002, 2, "short"), (0, 3, "triple")):
                project.sleeper("double.py", seconds, factor)
                replies.append(await call("evaluate", kernel="double.py", tags=tags))
            assert [one["reason"] for one in replies] == ["baseline", "faster", "wrong_result"]
            assert "notes" not in replies[1]
            assert [row["median_us"] > 2000 for row in replies[1]["cases"].values()] == [True]
            assert "elements differ" in replies[2]["failure"]
            assert "0.002" in (project.path / replies[2]["best"]["path"]).read_text()

            history = await call("history", kernel="double.py")
            assert [lesson.partition(":")[0] for lesson in history["blocked"]] == ["triple"]
            assert len(history["iterations"]) == 3
            assert "no profile" in (await call("diagnosis", kernel="double.py"))["diagnosis"]
            assert "0 to 2" in await call("diagnosis", kernel="double.py", iteration=3)
            found = await call("search", query="triton/split_k")
            assert [entry["name"] for entry in found["entries"]] == ["triton/split_k"]

    asyncio.run(drive())
    restarted = Tools(project.path, ())
    assert len(restarted.history("double.py")["iterations"]) == 3
    project.write("other.py", "")
    with pytest.raises(SetupError, match="has no run yet"):
        restarted.history("other.py")
