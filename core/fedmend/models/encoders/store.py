"""Find an encoder's files, fetching them only if no verified copy exists. Torch is not imported."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fedmend.errors import InvalidError, NotFoundError
from fedmend.study.encoder_spec import EncoderFiles

DIRECTORIES_VARIABLE = "FEDMEND_ENCODERS"
MISSING_EXTRA_MESSAGE = "an encoder needs: pip install 'fedmend[encoders]'"
FILE_PATTERNS = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "adapter_config.json",
    "*processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "modules.json",
    "sentence_bert_config.json",
    "*Pooling/config.json",
)
"""The files that determine an encoder's features. None is code or a pickle."""


def hash_files(directory: Path, patterns: Sequence[str] = FILE_PATTERNS) -> str:
    """Return the SHA-256 over the names and contents of the `patterns` in `directory`."""
    hasher = hashlib.sha256()
    paths = {path for pattern in patterns for path in directory.glob(pattern) if path.is_file()}
    for path in sorted(path for path in paths if not path.name.startswith(".")):
        with path.open("rb") as file:
            file_digest = hashlib.file_digest(file, "sha256").hexdigest()
        hasher.update(f"{file_digest}  {path.relative_to(directory).as_posix()}\n".encode())
    return hasher.hexdigest()


@dataclass(frozen=True)
class EncoderStore:
    """The locations of encoders' files, and the limits on fetching them."""

    directories: tuple[Path, ...] = ()
    """Copies of encoders, recognized by digest. `DIRECTORIES_VARIABLE` lists further ones."""
    cache_directory: Path | None = None
    """Receives downloads. None: the user's Hugging Face cache, which is searched in any case."""
    allowed_names: tuple[str, ...] | None = None
    """Glob patterns of the repositories that may be used.

    None trusts the study: any repository may be used, and so may a directory that it names.
    """

    def permits(self, files: EncoderFiles) -> bool:
        """Return whether `files` may be fetched, or else have a copy here. No request is made."""
        if files.revision and self._is_allowed(files.name):
            return True
        return any(hash_files(path) == files.digest for path in self._iterate_copies(files))

    def find_directory(self, files: EncoderFiles, patterns: Sequence[str] = FILE_PATTERNS) -> Path:
        """Return a directory in which the files matching `patterns` have `files.digest`.

        Raises NotFoundError if there is no copy, and none may or can be fetched.
        """
        mismatches = []
        for directory in self._iterate_copies(files):
            if hash_files(directory, patterns) == files.digest:
                return directory
            mismatches.append(str(directory))
        try:
            if not files.revision:
                raise NotFoundError("it was pinned from a directory, so it cannot be fetched")
            if not self._is_allowed(files.name):
                raise NotFoundError("`policy.encoders` does not allow fetching it")
            directory = self.fetch_snapshot(files.name, files.revision, patterns)
        except NotFoundError as error:
            detail = f" The files differ in: {', '.join(mismatches)}" if mismatches else ""
            raise NotFoundError(
                f"no copy of the encoder {files.name!r} has the digest {files.digest[:12]}, and "
                f"{error}. List a directory with a copy in `encoders` of site.toml, or in "
                f"{DIRECTORIES_VARIABLE}.{detail}"
            ) from None
        if (digest := hash_files(directory, patterns)) != files.digest:
            raise InvalidError(
                f"the files of the encoder {files.name!r} in {directory} have the digest {digest}, "
                f"but the study's is {files.digest}; if they were altered, delete "
                f"{directory.parents[1]}"
            )
        return directory

    def fetch_snapshot(
        self, name: str, revision: str | None, patterns: Sequence[str] = FILE_PATTERNS
    ) -> Path:
        """Download `patterns` of the repository `name`. The result is named after its commit."""
        try:
            return _get_snapshot(name, revision, self.cache_directory, allow_patterns=[*patterns])
        except NotFoundError:
            raise
        except Exception as error:  # The client raises its HTTP library's errors too.
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise NotFoundError(f"fetching {name!r} from Hugging Face failed: {cause}") from None

    def _is_allowed(self, name: str) -> bool:
        patterns = ("*",) if self.allowed_names is None else self.allowed_names
        return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)

    def _iterate_copies(self, files: EncoderFiles) -> Iterator[Path]:
        """Yield the local directories that may hold `files`. No request is made."""
        yield from self.directories
        yield from map(Path, filter(None, os.getenv(DIRECTORIES_VARIABLE, "").split(os.pathsep)))
        if not files.revision:
            if self.allowed_names is None:
                yield Path(files.name)
        elif self._is_allowed(files.name):
            for cache_directory in dict.fromkeys([self.cache_directory, None]):
                with suppress(OSError, ValueError):
                    yield _get_snapshot(
                        files.name,
                        files.revision,
                        cache_directory,
                        allow_patterns=["config.json"],
                        local_files_only=True,
                    )


def _get_snapshot(
    name: str, revision: str | None, cache_directory: Path | None, **options: Any
) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise NotFoundError(MISSING_EXTRA_MESSAGE) from None
    return Path(
        huggingface_hub.snapshot_download(
            name, revision=revision, cache_dir=cache_directory, **options
        )
    )
