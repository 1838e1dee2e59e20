"""Generate the Python stubs of every proto in core/fedmend/v1. With --check, only compare."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROTO_DIRECTORY = Path(__file__).resolve().parent
PACKAGE_PATH = Path("fedmend/v1")
STUB_DIRECTORY = PROTO_DIRECTORY.parent / "core" / PACKAGE_PATH


def read_stubs(directory: Path) -> dict[str, bytes]:
    """Return the contents of the stub files in `directory`, by file name."""
    return {path.name: path.read_bytes() for path in directory.glob("*_pb2*.py*")}


def generate_stubs() -> dict[str, bytes]:
    """Run protoc in a temporary directory and return the stubs' contents, by file name."""
    scripts_directory = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as output_directory:
        command = [
            *(sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTO_DIRECTORY}"),
            *(f"--plugin={scripts_directory}/protoc-gen-{name}" for name in ("mypy", "mypy_grpc")),
            *(f"--{name}_out={output_directory}" for name in ("python", "grpc_python")),
            *(f"--{name}_out=quiet:{output_directory}" for name in ("mypy", "mypy_grpc")),
            *map(str, sorted((PROTO_DIRECTORY / PACKAGE_PATH).glob("*.proto"))),
        ]
        if subprocess.run(command, check=False).returncode:
            sys.exit("protoc failed")
        return read_stubs(output_directory / PACKAGE_PATH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the stubs are stale")
    check_only = parser.parse_args().check
    generated, existing = generate_stubs(), read_stubs(STUB_DIRECTORY)
    stale_names = sorted(
        name for name in generated | existing if generated.get(name) != existing.get(name)
    )
    if check_only and stale_names:
        sys.exit(f"stale stubs: {', '.join(stale_names)}; run `python protos/generate.py`")
    for name in stale_names:
        if name in generated:
            (STUB_DIRECTORY / name).write_bytes(generated[name])
        else:
            (STUB_DIRECTORY / name).unlink()


if __name__ == "__main__":
    main()
