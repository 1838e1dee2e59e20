"""Runs every speed benchmark in sequence. The accuracy benchmarks need data; see their docs."""

import subprocess
import sys
from pathlib import Path

COMMANDS = [
    "startup.py",
    "rounds.py --superlink",
    "secure_rounds.py --flower",
    "network.py",
    "scale.py",
    "scoring.py",
    "training.py",
    "loading.py",
    "encoding.py",
    "review.py",
    "dashboard.py",
    "soak.py --kills 0",
]

if __name__ == "__main__":
    failed_commands = []
    for command in COMMANDS:
        print(f"\n== {command}", flush=True)
        if subprocess.call([sys.executable, *command.split()], cwd=Path(__file__).parent):
            failed_commands.append(command)
    sys.exit(f"failed: {', '.join(failed_commands)}" if failed_commands else 0)
