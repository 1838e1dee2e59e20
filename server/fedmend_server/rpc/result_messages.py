"""Conversion of stage results and error estimates to protobuf messages."""

from collections.abc import Sequence
from dataclasses import replace

from fedmend.study.estimates import CountEstimate, ErrorEstimate
from fedmend.study.metrics import Metrics
from fedmend.v1 import operator_pb2 as pb
from fedmend.v1 import site_pb2
from fedmend_server.domain import evaluation, privacy
from fedmend_server.domain.study import StageResult, Study


def encode_result_summaries(study: Study) -> list[pb.StageResult]:
    """Encode the results of `study` without their curves and their figures by site or class."""
    messages = [_encode_result_summary(study, result) for result in study.results]
    if messages:
        _add_comparison(messages[-1], study, study.results[-1])
    return messages


def encode_full_result(study: Study, result: StageResult) -> pb.StageResult:
    """Encode all of `result`."""
    message = _encode_result_summary(study, result)
    _add_comparison(message, study, result)
    if errors := result.errors:
        message.errors.CopyFrom(encode_errors(study, errors))
        message.errors.by_site.extend(
            _encode_part(*item) for item in sorted(errors.by_site.items())
        )
    if metrics := result.metrics:
        _add_evaluation_details(message.evaluation, metrics)
        if metrics.checked:
            _add_evaluation_details(message.checked_evaluation, metrics.checked)
    return message


def encode_errors(study: Study, errors: ErrorEstimate) -> pb.ErrorEstimate:
    """Encode `errors` in total and by class, but not by site."""
    message = _encode_error_total(errors)
    message.by_class.extend(map(_encode_part, study.spec.classes, errors.by_class, strict=False))
    return message


def encode_site_errors(errors: ErrorEstimate | None, site: str) -> site_pb2.CountEstimate | None:
    """Encode the estimate for `site`, or return None if `errors` has none."""
    return _encode_count(errors.by_site[site]) if errors and site in errors.by_site else None


def encode_own_scores(study: Study, site: str) -> site_pb2.ListOwnScoresResponse:
    """Encode the scores and error estimates of `site`, for each stage that has either."""
    response = site_pb2.ListOwnScoresResponse()
    for result in study.results:
        scores = result.selection.scores.get(site) if result.selection else None
        errors, count = result.errors, encode_site_errors(result.errors, site)
        if scores or count:
            entry = response.stages.add(stage=result.stage, scores=scores, errors=count)
            if errors and count:
                entry.errors_description = replace(errors, total=errors.by_site[site]).describe()
    return response


def _encode_result_summary(study: Study, result: StageResult) -> pb.StageResult:
    advice = result.selection.advice if result.selection else ""
    errors = _encode_error_total(result.errors) if result.errors else None
    if (metrics := result.metrics) is None:
        return pb.StageResult(stage=result.stage, spent=result.spent, advice=advice, errors=errors)
    return pb.StageResult(
        stage=result.stage,
        spent=result.spent,
        accuracy=metrics.accuracy,
        balanced_accuracy=metrics.balanced_accuracy,
        recalls=[
            pb.StageResult.Recall(name=name, recall=recall)
            for name, recall in zip(study.spec.classes, metrics.recall, strict=True)
            if recall is not None
        ],
        rows=metrics.rows,
        trusted=metrics.trusted,
        noisy=privacy.has_noisy_metrics(study),
        advice=advice,
        errors=errors,
        evaluation=_encode_evaluation(study.spec.classes, metrics),
        checked_evaluation=_encode_evaluation(study.spec.classes, metrics.checked)
        if metrics.checked
        else None,
    )


def _encode_evaluation(classes: Sequence[str], metrics: Metrics) -> pb.Evaluation:
    positive_class = metrics.positive_class
    return pb.Evaluation(
        rows=metrics.rows,
        measures=map(_encode_measure, evaluation.get_pooled_measures(metrics).values()),
        headline=metrics.headline,
        positive_class="" if positive_class is None else classes[positive_class],
        threshold=metrics.threshold,
    )


def _add_evaluation_details(message: pb.Evaluation, metrics: Metrics) -> None:
    for false_positive_rate, sensitivity in metrics.roc:
        message.roc.add(false_positive_rate=false_positive_rate, sensitivity=sensitivity)
    for point in metrics.calibration:
        message.calibration.add(**point._asdict())
    for site, site_metrics in sorted(metrics.sites.items()):
        measures = map(_encode_measure, evaluation.get_site_measures(site_metrics).values())
        message.sites.add(site=site, rows=site_metrics.rows, measures=measures)
    for name, label_metrics in metrics.labels.items():
        message.labels.append(_encode_evaluation((f"not {name}", name), label_metrics))
        _add_evaluation_details(message.labels[-1], label_metrics)


def _add_comparison(message: pb.StageResult, study: Study, result: StageResult) -> None:
    if compared := evaluation.compare_with_first_stage(study, result):
        baseline_stage, comparison = compared
        message.comparison.CopyFrom(
            pb.Comparison(
                baseline_stage=baseline_stage,
                changes=comparison.changes,
                rows=comparison.rows,
                note=comparison.note,
            )
        )


def _encode_measure(measure: evaluation.Measure) -> pb.Measure:
    return pb.Measure(**vars(measure))


def _encode_error_total(errors: ErrorEstimate) -> pb.ErrorEstimate:
    return pb.ErrorEstimate(
        total=_encode_count(errors.total),
        review_count=errors.review_count,
        description=errors.describe(),
    )


def _encode_part(name: str, count: CountEstimate) -> pb.ErrorEstimate.Part:
    return pb.ErrorEstimate.Part(name=name, count=_encode_count(count))


def _encode_count(count: CountEstimate) -> site_pb2.CountEstimate:
    return site_pb2.CountEstimate(estimate=count.estimate, low=count.low, high=count.high)
