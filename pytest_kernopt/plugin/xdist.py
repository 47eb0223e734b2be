"""This process's part in a pytest-xdist session, and what xdist carries for the plugin."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from pytest_kernopt.backends.lock import claim_least_used, lock_of
from pytest_kernopt.backends.nvidia.driver import visible_uuids
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Device
from pytest_kernopt.plugin.options import XDIST_KEY, is_kernel_test


def is_coordinator(config: pytest.Config) -> bool:
    """Return whether this process only hands out tests to xdist's nodes."""
    has_nodes = config.getoption("dist", "no") != "no" and config.getoption("tx", None)
    runs_no_test = config.option.collectonly or config.option.kernopt_screening
    return bool(has_nodes) and not runs_no_test


def is_node(config: pytest.Config) -> bool:
    """Return whether this is one of xdist's workers. To the plugin it is a controller."""
    return hasattr(config, "workerinput")


def node_input(config: pytest.Config) -> dict[str, Any]:
    """Return what the coordinator sent to this node, or nothing if this is no node."""
    return dict(getattr(config, "workerinput", {}).get(XDIST_KEY, {}))


def send_at_end(config: pytest.Config, **plain: object) -> None:
    """Have xdist carry plain data to the coordinator when this node ends."""
    config.workeroutput.setdefault(XDIST_KEY, {}).update(plain)  # type: ignore[attr-defined]


def gpu_for(config: pytest.Config) -> int | None:
    """Return which of its host's GPUs a node should use, or None if there is no choice.

    The node's name cannot tell, as names count over all hosts.
    """
    if not is_node(config) or len(uuids := visible_uuids()) < 2:
        return None
    return claim_least_used(uuids)


class OtherTests:
    """A plugin that keeps a node's other tests off the first GPU while a kernel is timed on it."""

    def __init__(self, device: Device, is_isolated: bool) -> None:
        uuids = visible_uuids() if device.kind == "cuda" and is_isolated else ()
        self._lock = lock_of(uuids[0] if uuids else device.uuid)

    # It comes first, so that pytest-timeout does not count the wait.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if is_kernel_test(item):
            return (yield)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(self._lock.shared())
            except SetupError as error:
                raise pytest.UsageError(f"kernopt: {error}") from None
            held.enter_context(self._lock.covering_children())
            self._lock.join_if_cuda_started()
            return (yield)
