"""Serve a coding agent through the Model Context Protocol, on stdin and stdout."""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_kernopt.cli.optimizer import sessions
from pytest_kernopt.cli.optimizer.tools import Tools
from pytest_kernopt.core.errors import SetupError

_INSTRUCTIONS = (
    "These tools check and time GPU kernels on this machine. Edit the kernel's file, then call "
    "evaluate with tags that name the one idea that you tried. Only its verdict tells which "
    "version is faster. Read history before you plan, and never edit the reference."
)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other arguments go to every pytest session, such as --kernopt-gpu=1."
    parser.set_defaults(for_pytest=[])


def run(options: argparse.Namespace) -> bool:
    if not importlib.util.find_spec("mcp"):
        raise SetupError("`kernopt mcp` needs Python 3.11 and `pip install 'pytest-kernopt[mcp]'`.")
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations

    def telling_errors(tool: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a tool, since the SDK hides the message of any other exception."""

        @functools.wraps(tool)
        def call(**arguments: Any) -> Any:
            try:
                return tool(**arguments)
            except (SetupError, OSError) as error:
                raise ToolError(str(error)) from None

        return call

    sessions.refuse_options(options.for_pytest, "mcp")
    tools = Tools(Path.cwd(), options.for_pytest)
    server = MCPServer("kernopt", instructions=_INSTRUCTIONS, log_level="WARNING")
    server.tool()(telling_errors(tools.evaluate))
    for reader in (tools.diagnosis, tools.search, tools.history):
        server.tool(annotations=ToolAnnotations(read_only_hint=True))(telling_errors(reader))
    server.run()
    return True
