"""What runs in a watched program's own processes. It must not import torch before they do."""

import functools
import importlib
import json
import os
from typing import Any

from pytest_kernopt.backends.patching import once_imported
from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.inside.targets import Handler, intercept
from pytest_kernopt.core.records import from_plain

_HANDLERS = {"record": "recording", "compare": "swapping", "time": "swapping"}


def start() -> None:
    """Do what the plan in the environment says."""
    if not (text := os.environ.get(plans.VARIABLE)):
        return
    plan = from_plain(plans.Plan, json.loads(text))
    try:
        plan.own_file(plans.STARTED).touch()
    except OSError:  # The command has ended, and this process has outlived it.
        return

    def make_handler() -> Handler:
        handler: Handler = _module(_HANDLERS[plan.task]).handler_for(plan)
        return handler

    if plan.task in ("rank", "time"):
        once_imported("torch", lambda: _module("profiling").start(plan))
    if plan.target is not None:
        intercept(plan, plan.target, functools.cache(make_handler))


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
