"""Call transformers on a local directory, with no network, remote code or unpickling."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fedmend.errors import InvalidError, NotFoundError
from fedmend.models.encoders.store import MISSING_EXTRA_MESSAGE

try:
    import transformers
except ImportError:
    raise NotFoundError(MISSING_EXTRA_MESSAGE) from None

_REMOTE_KERNEL = re.compile(r'implementation\w*"\s*:\s*(\{[^}]*|"[^"]*)/')
"""A configuration can name a repository of attention kernels, which transformers would run."""


def load_component(class_name: str, directory: Path, **options: Any) -> Any:
    """Return the result of `from_pretrained` of the transformers class `class_name`."""
    try:
        with _silence_transformers():
            return getattr(transformers, class_name).from_pretrained(
                str(directory), local_files_only=True, trust_remote_code=False, **options
            )
    except Exception as error:  # Each architecture raises its own types for unusable files.
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it needs its repository's own code, which fedmend never runs"
        raise InvalidError(f"{directory} cannot be loaded as an encoder: {cause}") from None


def load_module(directory: Path) -> Any:
    """Return the frozen float32 model in `directory`, on the CPU and without its task head."""
    config_path = directory / "config.json"
    if not config_path.is_file() or not any(directory.glob("model*.safetensors")):
        raise InvalidError(
            f"{directory} needs config.json and model.safetensors. Pickled weights are not read: "
            "convert them with transformers' `save_pretrained`, and pin that directory"
        )
    if _REMOTE_KERNEL.search(config_path.read_text(errors="replace")):
        raise InvalidError(f"{config_path} names a remote kernel, which fedmend never runs")
    with torch.random.fork_rng(devices=[]):  # Absent weights are drawn from the global generator.
        module, report = load_component(
            "AutoModel",
            directory,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
        )
    # Such weights would differ between sites. A classifier's checkpoint often has no pooler.
    for key in sorted(report["missing_keys"]):
        if not key.startswith("pooler."):
            raise InvalidError(f"the weights in {directory} lack {key!r}")
        module.pooler = None
    return module.eval().requires_grad_(False)


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hide the progress bar and the report on unused weights, then restore both settings."""
    library_logging = transformers.logging
    verbosity = library_logging.get_verbosity()
    hook = library_logging.set_tqdm_hook(
        lambda create_bar, args, kwargs: create_bar(*args, **kwargs | {"disable": True})
    )
    library_logging.set_verbosity_error()
    try:
        yield
    finally:
        library_logging.set_verbosity(verbosity)
        library_logging.set_tqdm_hook(hook)
