"""The outside scripts and real traces that HEADROOM_TEST_SHARED holds. They are read, and never copied."""

import importlib
import sys
from unittest.mock import patch


def script(shared, name):
    """They import each other by bare names."""
    with (
        patch.object(sys, "path", [str(shared / "referee"), *sys.path]),
        patch.object(sys, "dont_write_bytecode", True),
    ):
        return importlib.import_module(name)


def trace(shared, name):
    return script(shared, "traces").load(shared / "traces" / f"{name}.json.gz")
