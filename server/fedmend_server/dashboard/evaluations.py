"""A stage's evaluation as the pages show it. Pure functions of the stored study."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from fedmend.evaluation.comparison import StageComparison, compare_stages
from fedmend.study.metrics import Metrics
from fedmend_server.domain import evaluation, privacy
from fedmend_server.domain.evaluation import Measure
from fedmend_server.domain.study import StageResult, Study
from fedmend_server.measures import list_leading_measures


@dataclass(frozen=True)
class EvaluationView:
    """The `metrics` of `result` in `study`. Values are computed on access, while rendering."""

    study: Study
    result: StageResult
    metrics: Metrics

    @property
    def is_noisy(self) -> bool:
        return privacy.has_noisy_metrics(self.study)

    @cached_property
    def measures(self) -> dict[str, Measure]:
        return evaluation.get_pooled_measures(self.metrics)

    @cached_property
    def leading_measures(self) -> list[Measure]:
        """The measures that a summary shows, the headline first."""
        names = list_leading_measures(self.metrics.headline)
        return [self.measures[name] for name in names if name in self.measures]

    @cached_property
    def checked(self) -> EvaluationView | None:
        """The evaluation on held-out rows with reviewed labels."""
        checked = self.metrics.checked
        return EvaluationView(self.study, self.result, checked) if checked else None

    def get_label_view(self, label: str) -> EvaluationView | None:
        """Return the evaluation of one `label` of a multi-label study, if it has rows."""
        metrics = self.metrics.labels.get(label)
        return EvaluationView(self.study, self.result, metrics) if metrics else None

    @cached_property
    def baseline_stage(self) -> int | None:
        return self._baseline and self._baseline[0]

    @property
    def comparison(self) -> StageComparison | None:
        """The like-for-like change since `baseline_stage`."""
        return self._baseline and self._baseline[1]

    @cached_property
    def _baseline(self) -> tuple[int, StageComparison] | None:
        return evaluation.compare_with_first_stage(self.study, self.result)

    def get_site_measures(self, site: str) -> dict[str, Measure]:
        """Return the measures on the rows of `site`, which are empty if it reported none."""
        site_metrics = self.metrics.sites.get(site)
        return evaluation.get_site_measures(site_metrics) if site_metrics else {}


def list_evaluations(study: Study) -> list[EvaluationView]:
    """Return the evaluated stages of `study`, in stage order."""
    return [EvaluationView(study, r, r.metrics) for r in study.results if r.metrics]


def group_by_test_rows(evaluations: list[EvaluationView]) -> list[list[EvaluationView]]:
    """Split `evaluations` into runs of consecutive stages that were measured on the same rows."""
    groups = [evaluations[:1]] if evaluations else []
    for previous, current in pairwise(evaluations):
        comparison = compare_stages(previous.metrics, current.metrics)
        all_sites = previous.metrics.sites.keys() | current.metrics.sites.keys()
        if not comparison.changes or len(comparison.sites) < len(all_sites):
            groups.append([])
        groups[-1].append(current)
    return groups
