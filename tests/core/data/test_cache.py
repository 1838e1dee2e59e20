import hashlib

import numpy as np
import PIL
import pytest
from numpy.testing import assert_array_equal

from fedmend.data import load_dataset
from fedmend.data.dataset import hash_sample
from fedmend.data.images.cache import load_or_compute_features
from fedmend.data.images.listing import compute_file_stamp
from tests.support.samples import make_data_study, make_noise, save_image

SAMPLES = np.arange(10, dtype=np.float32).reshape(5, 2)


def load_doubled(cache_directory, samples, cache_key=("train",), **options):
    """Load `2 * samples` through the cache, and return the row indices of each computed batch."""
    batches = []

    def compute_features(row_indices):
        batches.append(row_indices)
        return 2 * samples[row_indices]

    features = load_or_compute_features(
        cache_directory,
        cache_key,
        [hash_sample(sample) for sample in samples],
        feature_shape=(2,),
        compute_features=compute_features,
        batch_size=2,
        **options,
    )
    assert_array_equal(features, 2 * samples, strict=True)
    return batches


def test_only_uncached_rows_are_computed(tmp_path):
    assert load_doubled(tmp_path, SAMPLES) == [[0, 1], [2, 3], [4]]
    assert load_doubled(tmp_path, SAMPLES) == []
    changed = SAMPLES[::-1].copy()
    changed[3] = -1
    assert load_doubled(tmp_path, changed) == [[3]]


def test_different_cache_keys_do_not_share_or_evict_rows(tmp_path):
    load_doubled(tmp_path, SAMPLES)
    assert load_doubled(tmp_path, SAMPLES[:1], ("test",)) == [[0]]
    assert load_doubled(tmp_path, SAMPLES) == []


def test_interrupted_computation_resumes(tmp_path):
    def raise_interrupt(row_count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_doubled(tmp_path, SAMPLES, on_progress=raise_interrupt)
    assert load_doubled(tmp_path, SAMPLES) == [[2, 3], [4]]


def test_empty_input_computes_nothing(tmp_path):
    assert load_doubled(tmp_path, SAMPLES[:0]) == []


def test_cache_in_released_format_is_reused(tmp_path):
    source = tmp_path / "images"
    image_path = save_image(source / "cat/a.png", make_noise(0))
    cache_key = ascii((1, PIL.__version__, source, (1, 8, 8), None, None))
    directory = tmp_path / f"cache/images-{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}"
    directory.mkdir(parents=True)
    cached_features = np.full((1, 1, 8, 8), 0.25, np.float32)
    digest = hash_sample(make_noise(0) / np.float32(255))
    (directory / "1.rows").write_bytes(cached_features.tobytes())
    (directory / "1.keys").write_bytes(compute_file_stamp(str(image_path)) + digest)
    spec = make_data_study(kind="images", shape=[1, 8, 8])
    dataset = load_dataset(spec, source, cache_directory=tmp_path / "cache")
    assert_array_equal(dataset.features, cached_features)
