"""The wheel contains every file that the commands need."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.scenarios import write_scenario

ROOT = Path(__file__).parents[2]


def test_installed_wheel_runs_a_demo_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    expected_files = {
        path.relative_to(package.parent).as_posix()
        for package in ROOT.glob("*/fedmend*")
        if (package / "__init__.py").exists()
        for path in package.rglob("*.*")
        if path.suffix != ".pyc"
    }
    assert "fedmend_workbench/scenario/demo.toml" in expected_files
    assert expected_files <= set(zipfile.ZipFile(wheel).namelist())

    install_directory = tmp_path / "installed"
    subprocess.run([*pip, "install", "--no-deps", "--target", install_directory, wheel], check=True)
    scenario_path = write_scenario(tmp_path, sites={"count": 2})
    output = subprocess.check_output(
        [install_directory / "bin/fedmend", "demo", scenario_path, "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(install_directory)},
    )
    assert json.loads(output)["arms"]["random"]["reviewed"] == [[0, 100, 200]]
