"""Loading of FILE.py:FUNCTION references. They come from local settings, never from a peer."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
lazy import multiprocessing

from fedmend.errors import InvalidError, NotFoundError

WEIGHTS_SUFFIX = ".safetensors"

type ModelSource = Callable[..., Any] | Path
"""What a machine maps a model's name to: a factory of modules, or a file of weights."""


def get_script_path(location: Path) -> Path | None:
    """Return the path of FILE.py if `location` has the form FILE.py:FUNCTION, or else None."""
    file, _, function = location.name.rpartition(":")
    return location.with_name(file) if file.endswith(".py") and function.isidentifier() else None


def read_script(location: Path) -> bytes:
    """Return the contents of FILE.py for a `location` of the form FILE.py:FUNCTION."""
    try:
        return _require_script_path(location).read_bytes()
    except OSError as error:
        raise InvalidError(f"{location}: {error.strerror}") from None


def _require_script_path(location: Path) -> Path:
    if not (script := get_script_path(location)):
        raise InvalidError(f"{location} does not have the form FILE.py:FUNCTION")
    return script


def load_model_source(location: Path) -> ModelSource:
    """Return `location` if it is a .safetensors file, and otherwise the function that it names."""
    return location if location.suffix == WEIGHTS_SUFFIX else load_function(location)


def load_function(location: Path) -> Callable[..., Any]:
    """Return a function that executes the script at `location` and calls the function it names.

    The returned function converts any exception into an InvalidError that names `location`.
    """
    script = _require_script_path(location)

    def call_function(*arguments: Any) -> Any:
        name = f"fedmend_own_{script.stem}"
        module = sys.modules[name] = ModuleType(name)  # Dataclasses and pickle look it up there.
        module.__file__ = str(script)
        try:
            with use_fork_start_method():
                SourceFileLoader(name, str(script)).exec_module(module)
                return getattr(module, location.name.rpartition(":")[2])(*arguments)
        except Exception as error:
            raise InvalidError(f"{location} raised {error!r}") from error

    return call_function


@contextmanager
def use_fork_start_method() -> Iterator[None]:
    """Start subprocesses by forking within the block, then restore the previous start method.

    Workers that user code starts, such as a DataLoader's, must inherit its module, because they
    cannot import it by name.
    """
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous_method, force=True)


def parse_model_options(options: Iterable[str]) -> dict[str, ModelSource]:
    """Map each `--model NAME=LOCATION` to its factory or file, checking that the file exists."""
    sources = {}
    for option in options:
        name, _, location = option.partition("=")
        path = Path(location).expanduser()
        if not (file := path if path.suffix == WEIGHTS_SUFFIX else get_script_path(path)):
            raise InvalidError(
                f"--model takes NAME=FILE.py:FUNCTION or NAME=FILE{WEIGHTS_SUFFIX}, not {option!r}"
            )
        if not file.is_file():
            raise NotFoundError(f"{file} does not exist")
        sources[name] = load_model_source(path)
    return sources
