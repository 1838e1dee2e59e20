"""Prometheus metrics, computed at each scrape. None has a site label, to bound cardinality."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedmend.study.ledger import GrantState
from fedmend.study.tasks import Phase
from fedmend_server import views
from fedmend_server.coordinator import Coordinator
from fedmend_server.dashboard.pages import get_site_condition
from fedmend_server.dashboard.records import GrantTotals
from fedmend_server.domain.evaluation import get_pooled_measures
from fedmend_server.domain.study import StudyStatus
from fedmend_server.studies.runner import StudyRunner

type _Sample = tuple[str, float, dict[str, str]]
"""A gauge's name without its prefix, its value, and its labels."""

_HELP_TEXTS = {
    "sites": "Sites that are invited or enrolled.",
    "sites_online": "Sites with an open stream.",
    "warnings": "Warnings that need an operator's attention.",
    "database_up": "1 while the database can be reached.",
    "certificate_expiry_timestamp_seconds": "When the certificate expires.",
    "study_state": "1 for the study's current state.",
    "study_phase": "1 for the study's current phase.",
    "study_stage": "The current stage, from 1.",
    "study_round": "Completed training rounds of the current stage.",
    "study_stalled": "1 while an error at the coordinator blocks the study.",
    "study_awaited_sites": "The sites that the study is waiting for.",
    "study_sites": "The study's sites, by condition.",
    "study_reviews": "The budget's free, reserved and spent reviews.",
    "study_grants": "Grants, by state.",
    "study_labels_changed": "Labels that reviews changed, as reported by the sites.",
    "study_accuracy_ratio": "The accuracy of the latest model.",
    "study_measure": "The latest model's pooled measures, such as auroc.",
    "study_label_measure": "The same for each label of a multi-label study.",
    "study_wrong_labels": "The estimated wrong labels that remain, and their 90% interval.",
}


def render_metrics(coordinator: Coordinator) -> bytes:
    """Return the metrics of `coordinator` and of the process in Prometheus's text format."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_CoordinatorCollector(coordinator))
    return generate_latest(registry)


@dataclass(eq=False)
class _CoordinatorCollector(Collector):
    coordinator: Coordinator

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"fedmend_{name}", help_text)
            for name, help_text in _HELP_TEXTS.items()
        }
        for name, value, labels in _iter_coordinator_samples(self.coordinator):
            families[name].add_sample(families[name].name, labels, value)
        return [family for family in families.values() if family.samples]


def _iter_coordinator_samples(coordinator: Coordinator) -> Iterator[_Sample]:
    expires_at = coordinator.certificates.current.expires_at
    yield "sites", len(coordinator.accounts.get_active_sites()), {}
    yield "sites_online", len(coordinator.connections), {}
    yield "warnings", len(views.list_warnings(coordinator)), {}
    yield "database_up", not coordinator.storage_error, {}
    yield "certificate_expiry_timestamp_seconds", expires_at.timestamp(), {}
    for runner in coordinator.runners.values():
        for name, value, labels in _iter_study_samples(coordinator, runner):
            yield name, value, {"study": runner.study.name, **labels}


def _iter_study_samples(coordinator: Coordinator, runner: StudyRunner) -> Iterator[_Sample]:
    study, ledger = runner.study, runner.study.ledger
    for status in StudyStatus:
        yield "study_state", status is study.status, {"state": status}
    for phase in Phase:
        yield "study_phase", phase is study.state.phase, {"phase": phase}
    yield "study_stage", study.state.stage, {}
    yield "study_round", study.state.round, {}
    yield "study_stalled", bool(views.get_study_error(runner)), {}
    yield "study_awaited_sites", len(views.get_wait_status(runner).sites), {}
    condition_counts = Counter(online=0, offline=0, late=0, holding=0)
    condition_counts.update(map(get_site_condition, views.list_members(coordinator, runner)))
    for condition, site_count in condition_counts.items():
        yield "study_sites", site_count, {"condition": condition}
    yield "study_reviews", ledger.free, {"part": "free"}
    yield "study_reviews", ledger.reserved, {"part": "reserved"}
    yield "study_reviews", ledger.spent, {"part": "spent"}
    grant_counts = Counter(grant.state for grant in ledger.grants)
    for state in GrantState:
        yield "study_grants", grant_counts[state], {"state": state}
    yield "study_labels_changed", GrantTotals(ledger.grants).changed_count or 0, {}
    if study.results and (metrics := study.results[-1].metrics):
        yield "study_accuracy_ratio", metrics.accuracy, {}
        for name, measure in get_pooled_measures(metrics).items():
            yield "study_measure", measure.value, {"measure": name}
        for label, label_metrics in metrics.labels.items():
            for name, measure in get_pooled_measures(label_metrics).items():
                yield "study_label_measure", measure.value, {"measure": name, "label": label}
    if study.results and (errors := study.results[-1].errors):
        for part, count in asdict(errors.total).items():
            yield "study_wrong_labels", count, {"part": part}
