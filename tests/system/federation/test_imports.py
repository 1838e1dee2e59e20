"""The most frequently used commands do not import torch or other modules that are slow to load."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hospital import make_table_lines, make_table_study

pytestmark = pytest.mark.anyio
HEAVY_MODULES = {"torch", "pandas", "scipy", "sklearn", "matplotlib"}


@pytest.mark.parametrize(
    "command",
    ["fedmend --help", "fedmend status", "client_agent grants", "client_agent check"],
)
async def test_frequent_command_imports_no_heavy_module(federation, tmp_path, command):
    (data_path := tmp_path / "records.csv").write_text("\n".join(make_table_lines()))
    await federation.start_coordinator()
    await federation.enroll_site("north", data_path)
    await federation.call_operator("create_study", make_table_study().to_toml())
    program, *arguments = command.split()
    environment = {"FEDMEND_ACCESS": federation.state_dir, "FEDMEND_AGENT_HOME": tmp_path / "north"}
    result = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-X", "importtime", Path(sys.executable).with_name(program), *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & HEAVY_MODULES
