"""Python imports this as a watched program starts, since its folder is first on PYTHONPATH."""

import contextlib
import importlib
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
this = sys.modules.pop(__name__)
# The installation may have a sitecustomize of its own, which this one has hidden.
with contextlib.suppress(ImportError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, this)
# A helper of the program's may run on another Python. The command tells if none has answered.
with contextlib.suppress(ImportError, SyntaxError):
    importlib.import_module("pytest_kernopt.capture.inside").start()
