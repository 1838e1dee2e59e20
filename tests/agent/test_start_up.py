"""`client_agent` starts without POSIX-only modules, and Ctrl-C prints no traceback."""

import subprocess
import sys

import pytest

START_UP_SCRIPT = """
import sys

class FailingFinder:
    def find_spec(self, name, *_):
        if name in {module_names!r}:
            raise {error}

sys.meta_path.insert(0, FailingFinder())
from fedmend_agent.cli import main
main()
"""


@pytest.mark.parametrize(
    ("module_names", "error", "exit_code"),
    [(["typer"], "KeyboardInterrupt", 130), (["resource", "termios"], "ModuleNotFoundError", 1)],
    ids=["Ctrl-C", "Windows"],
)
def test_failed_import_prints_no_traceback(tmp_path, module_names, error, exit_code):
    script = START_UP_SCRIPT.format(module_names=module_names, error=error)
    command = [sys.executable, "-c", script, "run", "--home", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == exit_code
    assert "Traceback" not in result.stderr
    assert ("is not enrolled" in result.stderr) == (exit_code == 1)
