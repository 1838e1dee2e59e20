"""Loading of the corpus that a scenario's `[data]` table describes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
lazy from sklearn.datasets import load_digits
lazy from sklearn.decomposition import PCA

from fedmend.arrays import Floats, Ints
from fedmend.errors import InvalidError
from fedmend.names import format_unknown_name
from fedmend.seeds import create_generator
from fedmend_workbench.datasets.archive import read_npz_corpus
from fedmend_workbench.datasets.consortium import read_study_corpus
from fedmend_workbench.datasets.corpus import Corpus, Samples, make_class_names
from fedmend_workbench.datasets.images import compute_image_features
from fedmend_workbench.datasets.published import READERS, read_published_set
from fedmend_workbench.datasets.settings import DataSettings


def load_corpus(settings: DataSettings, cache_directory: Path) -> Corpus:
    """Read and validate the data in `settings`. Cache image features in `cache_directory`."""
    if settings.source in READERS:
        corpus = _load_published_corpus(settings, cache_directory)
    else:
        corpus = _load_feature_corpus(settings, cache_directory)
        row_indices = _sample_row_indices(len(corpus.train.labels), settings.rows)
        corpus = _select_training_rows(corpus, row_indices)
    return _apply_pca(corpus, settings.components) if settings.components else corpus


def _load_feature_corpus(settings: DataSettings, cache_directory: Path) -> Corpus:
    """Load a source that needs no image preprocessing: a study's files, digits or a .npz file."""
    if settings.study:
        return read_study_corpus(
            settings.study,
            settings.sites,
            cache_directory,
            reads_predictions=not settings.predictions,
        )
    source = settings.source or ""
    if source != "digits" and not source.lower().endswith(".npz"):
        detail = format_unknown_name("data set", source, ["digits", *READERS])
        raise InvalidError(f"data: {detail} (the name of a file must end in .npz)")
    if settings.folder or settings.backbone or settings.image_size:
        raise InvalidError(
            "data: `folder`, `backbone` and `image_size` apply to the published image sets, "
            f"not to {source!r}"
        )
    return _load_digits_corpus() if source == "digits" else read_npz_corpus(Path(source))


def _load_digits_corpus() -> Corpus:
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    return Corpus(make_class_names(labels), Samples(images, labels.astype(np.int64)), None)


def _load_published_corpus(settings: DataSettings, cache_directory: Path) -> Corpus:
    assert settings.source
    train, test = read_published_set(settings.source, settings.folder)
    row_indices = _sample_row_indices(len(train.labels), settings.rows)
    train_images = train.images[row_indices]
    train_features = compute_image_features(train_images, "train", settings, cache_directory)
    test_features = compute_image_features(test.images, "test", settings, cache_directory)
    return Corpus(
        make_class_names(train.labels, test.labels),
        Samples(train_features, train.labels[row_indices]),
        Samples(test_features, test.labels),
        None if train.given_labels is None else train.given_labels[row_indices],
    )


def _sample_row_indices(row_count: int, sample_size: int | None) -> Ints | slice:
    """Sample with a fixed seed, so that all scenario seeds share the rows and their features."""
    if sample_size is None:
        return slice(None)
    if sample_size > row_count:
        raise InvalidError(
            f"data.rows is {sample_size:,}, but the data has only {row_count:,} training rows"
        )
    return np.sort(create_generator(0, "rows").choice(row_count, sample_size, replace=False))


def _select_training_rows(corpus: Corpus, row_indices: Ints | slice) -> Corpus:
    return replace(
        corpus,
        train=Samples(corpus.train.features[row_indices], corpus.train.labels[row_indices]),
        given_labels=None if corpus.given_labels is None else corpus.given_labels[row_indices],
        row_sites=None if corpus.row_sites is None else corpus.row_sites[row_indices],
        patients=None if corpus.patients is None else corpus.patients[row_indices],
    )


def _apply_pca(corpus: Corpus, component_count: int) -> Corpus:
    """Project `corpus` onto the first `component_count` principal components of its train rows."""

    def flatten_features(samples: Samples) -> Floats:
        return samples.features.reshape(len(samples.labels), -1)

    try:
        pca = PCA(component_count, random_state=0).fit(flatten_features(corpus.train))
    except ValueError as error:
        raise InvalidError(f"data.components: {str(error).splitlines()[0]}") from None

    def project_samples(samples: Samples) -> Samples:
        return Samples(pca.transform(flatten_features(samples)), samples.labels)

    train = project_samples(corpus.train)
    return replace(corpus, train=train, test=corpus.test and project_samples(corpus.test))
