"""The site's own predictions, for a study whose `model.kind` is "given"."""

from pathlib import Path

from fedmend.arrays import Floats
from fedmend.data import Dataset
from fedmend.data.predictions import load_predictions
from fedmend.study.spec import StudySpec
from fedmend_agent.site_directory import SiteDirectory


def load_site_predictions(
    site_directory: SiteDirectory, spec: StudySpec, dataset: Dataset, data_path: Path
) -> Floats | None:
    """Return the (rows, classes) probabilities of `dataset`, or None if `spec` needs none.

    They come from the study's entry in `[predictions]`, or else from `data_path`, the source of
    `dataset`. Raises DataError if they are invalid.
    """
    if spec.model.kind != "given":
        return None
    mapping, has_config = site_directory.get_mapping(spec.name), site_directory.config_file.exists()
    if not (location := has_config and site_directory.load_config().predictions.get(spec.name)):
        return load_predictions(spec, dataset, data_path, mapping=mapping)
    if dataset.features.shape != (len(dataset), *spec.data.input_shape):
        # A check encodes no images or texts, but a model needs their features.
        dataset = site_directory.load_dataset(spec)
    return load_predictions(
        spec,
        dataset,
        data_path,
        site_directory.resolve_path(location),
        mapping=mapping,
        models=site_directory.load_models(),
        encoders=site_directory.get_encoder_store(),
    )
