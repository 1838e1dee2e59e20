"""Virtual environments under build/ for the peer projects that the benchmarks compare with."""

import subprocess
import sys
from pathlib import Path

ENVIRONMENTS_DIRECTORY = Path(__file__).resolve().parents[1] / "build" / "peers"


def get_peer_python(name, *requirements, forced=()):
    """Return the interpreter of the environment `name`, created with `requirements` if needed.

    `forced` packages are installed too, ignoring their dependencies and required Python version.
    """
    directory = ENVIRONMENTS_DIRECTORY / name
    python, stamp_file = directory / "bin" / "python", directory / "requirements.txt"
    expected_stamp = repr((requirements, forced))
    if not stamp_file.exists() or stamp_file.read_text() != expected_stamp:
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        install_command = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install_command, *requirements], check=True, stdout=sys.stderr)
        if forced:
            arguments = "--no-deps", "--ignore-requires-python", *forced
            subprocess.run([*install_command, *arguments], check=True, stdout=sys.stderr)
        stamp_file.write_text(expected_stamp)
    return python
