"""Pin an encoder for a study, and load it with proof that it computes the pinned features."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedmend.arrays import Floats
from fedmend.errors import FedmendError, InvalidError, NotFoundError
from fedmend.models.encoders.store import EncoderStore, hash_files
from fedmend.study.encoder_spec import PROBE_VALUE_COUNT, EncoderSpec, Modality
lazy from fedmend.models.encoders.image import ImageEncoder
lazy from fedmend.models.encoders.text import TextEncoder

_PROBE_TOLERANCE = 0.02
"""About the relative error in features that is accepted. Devices differ by far less."""


def pin_encoder(
    name: str, revision: str | None = None, modality: Modality | None = None
) -> EncoderSpec:
    """Return the `[data.encoder]` table of an encoder.

    Args:
        name: A directory, or else a Hugging Face repository, which is fetched.
        revision: The repository's branch, tag or commit. None: its main branch.
        modality: The tower of an image-text model. None: "image", unless it only reads text.
    """
    if (directory := Path(name).expanduser().absolute()).is_dir():
        if revision:
            raise InvalidError(f"{name} is a directory, so the revision {revision!r} cannot apply")
        name = str(directory)
    elif name.startswith((".", "/", "~")):
        raise NotFoundError(f"{name} is not a directory")
    else:
        directory = EncoderStore().fetch_snapshot(name, revision)
        revision = directory.name
    if not modality:
        has_tokenizer = any(directory.glob("tokenizer*")) or any(directory.glob("vocab.*"))
        is_text = has_tokenizer and not any(directory.glob("*processor_config.json"))
        modality = "text" if is_text else "image"
    encoder, features = _open_encoder(directory, modality)
    probe = _project_features(features)
    if not _matches_probe(encoder.encode_probe(), probe):
        raise InvalidError(f"the features of {name!r} are random or not finite")
    return EncoderSpec(
        name=name,
        revision=revision,
        digest=hash_files(directory),
        modality=modality,
        width=len(features),
        probe=probe,
    )


@lru_cache(maxsize=2)
def load_encoder(spec: EncoderSpec, store: EncoderStore = EncoderStore()) -> Any:  # noqa: B008
    """Return the `ImageEncoder` or `TextEncoder` that `spec` pins. Callers share the result.

    Raises a FedmendError unless its files and its features of a fixed input are those of `spec`.
    A site with other features would be indistinguishable from one with wrong labels.
    """
    encoder, features = _open_encoder(store.find_directory(spec), spec.modality)
    if len(features) != spec.width or not _matches_probe(features, spec.probe):
        raise InvalidError(
            f"here the encoder {spec.name!r} has width {len(features)} and probe "
            f"{list(_project_features(features))}, but the study has {spec.width} and "
            f"{list(spec.probe)}; install the versions of transformers and Pillow that pinned it"
        )
    return encoder


def _open_encoder(directory: Path, modality: Modality) -> tuple[ImageEncoder | TextEncoder, Floats]:
    """Return the encoder in `directory`, and its features of a fixed input."""
    try:
        encoder = ImageEncoder(directory) if modality == "image" else TextEncoder(directory)
        return encoder, encoder.encode_probe()
    except FedmendError:
        raise
    except Exception as error:  # A model of another kind fails in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise InvalidError(f"{directory} does not work as a {modality} encoder: {cause}") from None


def _project_features(features: Floats) -> tuple[float, ...]:
    """Return products of the normalized `features` with fixed vectors of ±1; each is about 1."""
    bits = np.random.PCG64(0).random_raw((PROBE_VALUE_COUNT, len(features))) % 2
    values = (2.0 * bits - 1) @ features / (np.linalg.norm(features) or 1)
    return tuple(values.round(4).tolist())


def _matches_probe(features: Floats, probe: tuple[float, ...]) -> bool:
    return np.allclose(_project_features(features), probe, rtol=0, atol=_PROBE_TOLERANCE)
