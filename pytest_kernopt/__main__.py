"""`python -m pytest_kernopt` is the `kernopt` command."""

import sys

from pytest_kernopt.cli.main import main

sys.exit(main())
