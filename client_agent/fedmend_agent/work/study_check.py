"""Applies the agent's checks of a study's data without joining it, for `client_agent check`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedmend.data import SourceReport, inspect_dataset
from fedmend.errors import FedmendError
from fedmend.models.encoders.loading import load_encoder
from fedmend.study.spec import StudySpec
from fedmend_agent.config import Policy
from fedmend_agent.grants.case_views import check_view_config
from fedmend_agent.labels.source_changes import SourceChange
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.work import approval, policy
from fedmend_agent.work.given_predictions import load_site_predictions
from fedmend_agent.work.study_data import StudyData, check_source_change


def check_offline(site_directory: SiteDirectory, spec: StudySpec, source: Path) -> SourceReport:
    """Report on `source`, with the mapping and `min_rows` of `site_directory` if it exists."""
    has_config = site_directory.config_file.exists()
    site_policy = site_directory.load_config().policy if has_config else Policy()
    report, _ = _inspect_source(site_directory, spec, source, site_policy)
    return report


def check_site_data(site_directory: SiteDirectory, spec: StudySpec) -> SourceReport:
    """Report on the site's configured data for `spec`, and on all that would keep it out."""
    config, source = site_directory.load_config(), site_directory.get_data_path(spec.name)
    report, data = _inspect_source(site_directory, spec, source, config.policy)
    with _report_refusal(report):
        policy.check_study(config.policy, spec)
        policy.check_encoder(encoders := site_directory.get_encoder_store(), spec)
        if spec.data.encoder:
            load_encoder(spec.data.encoder, encoders)
        components = site_directory.load_components(spec)
        policy.check_model_size(config.policy, components)
    if data:
        with site_directory.open_store() as store:
            change = SourceChange.from_dataset(store, spec, data.dataset)
        with _report_refusal(report):
            check_source_change(change)
            report.notes.extend(filter(None, [change.describe_losses()]))
    try:
        check_view_config(site_directory, spec)
    except FedmendError as error:
        report.problems.append(str(error))
    if cause := approval.describe_missing_approval(site_directory, config, spec):
        report.notes.append(f"{cause}; to join a study with it, run `client_agent approve`")
    return report


def _inspect_source(
    site_directory: SiteDirectory, spec: StudySpec, source: Path, site_policy: Policy
) -> tuple[SourceReport, StudyData | None]:
    report, dataset = inspect_dataset(spec, source, mapping=site_directory.get_mapping(spec.name))
    if dataset is None:
        return report, None
    data = StudyData(spec, dataset)
    with _report_refusal(report):
        load_site_predictions(site_directory, spec, dataset, source)
    with _report_refusal(report):
        policy.check_row_count(site_policy, data.training_row_count)
    return report, data


@contextmanager
def _report_refusal(report: SourceReport) -> Iterator[None]:
    try:
        yield
    except FedmendError as error:
        report.problems.append(f"the site would refuse the study: {error}")
