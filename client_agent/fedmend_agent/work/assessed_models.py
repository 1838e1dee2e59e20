"""Keeps the shared model that each study last had the site assess, for `client_agent compare`."""

from typing import NamedTuple

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedmend.arrays import Arrays
from fedmend.errors import InvalidError, NotFoundError
from fedmend.files import write_atomically
from fedmend.names import format_unknown_name
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Task
from fedmend_agent.site_directory import SiteDirectory


class AssessedModel(NamedTuple):
    """The arrays of the Assess task of `stage`, and the study that they belong to."""

    spec: StudySpec
    stage: int
    arrays: Arrays


def save_model(site_directory: SiteDirectory, spec: StudySpec, task: Task) -> None:
    """Store the model in the Assess `task`, replacing the previous one of that study name."""
    arrays = {name: values for name, values in task.arrays.items() if not name.startswith("early.")}
    metadata = {"study": spec.to_toml(), "stage": str(task.stage)}
    directory = site_directory.assessed_model_directory
    directory.mkdir(mode=0o700, exist_ok=True)
    with write_atomically(directory / f"{spec.name}.safetensors") as file:
        file.write(safetensors.numpy.save(arrays, metadata))


def load_model(site_directory: SiteDirectory, study_name: str | None) -> AssessedModel:
    """Return the stored model of `study_name` or, if that is None, of the only study with one."""
    paths = site_directory.assessed_model_directory.glob("[!.]*.safetensors")
    path_by_name = {path.stem: path for path in sorted(paths)}
    if not path_by_name:
        raise NotFoundError("this site has no shared model yet; one arrives when a training ends")
    if study_name is None:
        if len(path_by_name) > 1:
            raise InvalidError(
                f"several studies have a model; name one of {', '.join(path_by_name)}"
            )
        (study_name,) = path_by_name
    if not (path := path_by_name.get(study_name)):
        raise NotFoundError(format_unknown_name("study", study_name, path_by_name))
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise InvalidError(f"{path}: cannot be read as a model: {error}") from None
    spec = StudySpec.from_definition(metadata["study"], str(path))
    return AssessedModel(spec, int(metadata["stage"]), arrays)
