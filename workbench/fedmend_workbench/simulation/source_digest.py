"""A digest of the code behind a run, so that a change to the code invalidates cached runs."""

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

HASHED_PACKAGES = (
    "fedmend",
    "fedmend_workbench.datasets",
    "fedmend_workbench.scenario",
    "fedmend_workbench.simulation",
)
"""The packages that every run depends on. The commands, demo and report cannot affect a run."""
LIBRARY_VERSIONS = {name: version(name) for name in ("numpy", "scikit-learn", "scipy", "torch")}
_NON_PLUGIN_PACKAGES = {"fedmend", "fedmend_workbench", *sys.stdlib_module_names}


def hash_package_files(name: str) -> str:
    """Return a digest of the .py files in the package `name`, or of the module `name`'s file.

    It covers the files' relative paths and contents, so it does not depend on the install location.
    """
    module = import_module(name)
    if hasattr(module, "__path__"):
        files = [
            (path.relative_to(directory).as_posix(), path)
            for directory in module.__path__
            for path in Path(directory).rglob("*.py")
            if path.is_file()
        ]
    else:
        file_name = getattr(module, "__file__", None)
        files = [(name, Path(file_name))] if file_name else []
    contents = sorted((key, hashlib.sha256(path.read_bytes()).digest()) for key, path in files)
    return hashlib.sha256(repr(contents).encode()).hexdigest()


# Computed at import, so that an edit during a sweep is not mistaken for the running code.
PACKAGE_DIGESTS = {name: hash_package_files(name) for name in HASHED_PACKAGES}


def compute_code_digest(classes: Iterable[type]) -> str:
    """Return a digest of `HASHED_PACKAGES`, `LIBRARY_VERSIONS` and any plug-ins in `classes`."""
    plugin_digests = [_hash_plugin_packages(cls) for cls in classes]
    inputs = PACKAGE_DIGESTS, LIBRARY_VERSIONS, plugin_digests
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


@cache
def _hash_plugin_packages(cls: type) -> tuple[str, ...]:
    """Hash the third-party top-level packages that define `cls` and its base classes.

    The result is cached, so that it keeps describing the code that was imported.
    """
    names = {base.__module__.partition(".")[0] for base in cls.__mro__} - _NON_PLUGIN_PACKAGES
    return tuple(map(hash_package_files, sorted(names)))
