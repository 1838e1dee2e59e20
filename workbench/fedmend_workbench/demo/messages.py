"""Conversion of the operator API's messages to the values that the simulator reports on."""

from collections.abc import Sequence

from fedmend.study.estimates import CountEstimate, ErrorEstimate
from fedmend.study.ledger import Grant
from fedmend.study.metrics import CalibrationPoint, Estimate, Metrics
from fedmend.v1 import operator_pb2 as pb
from fedmend.v1 import site_pb2


def decode_grant(message: pb.Grant) -> Grant:
    """Return the terms and progress in `message`, without its state and tally."""
    return Grant(
        message.stage,
        message.site,
        message.reviews,
        message.random_slice,
        message.reason,
        reviewed=message.reviewed,
        label_quotas=tuple(label.quota for label in message.labels),
        holdout_reviews=message.holdout_reviews,
    )


def decode_metrics(result: pb.StageResult, classes: Sequence[str]) -> Metrics:
    """Return the pooled measures and curves in `result`, with recalls in the order of `classes`."""
    evaluation = result.evaluation
    baselines = {m.name: m.baseline for m in evaluation.measures if m.HasField("baseline")}
    recall_by_class = {entry.name: entry.recall for entry in result.recalls}
    return Metrics(
        stage=result.stage - 1,
        rows=result.rows,
        accuracy=result.accuracy,
        balanced_accuracy=result.balanced_accuracy,
        recall=tuple(map(recall_by_class.get, classes)),
        trusted=result.trusted,
        measures={
            measure.name: Estimate(measure.value, measure.low, measure.high)
            for measure in evaluation.measures
        },
        positive_class=classes.index(name) if (name := evaluation.positive_class) else None,
        threshold=evaluation.threshold if evaluation.HasField("threshold") else None,
        prevalence=baselines.get("mean_risk"),
        constant_accuracy=baselines.get("accuracy"),
        constant_brier=baselines.get("brier"),
        roc=tuple((point.false_positive_rate, point.sensitivity) for point in evaluation.roc),
        calibration=tuple(
            CalibrationPoint(point.predicted, point.observed, point.low, point.high, point.rows)
            for point in evaluation.calibration
        ),
    )


def decode_errors(result: pb.StageResult) -> ErrorEstimate | None:
    """Return the estimate in `result`, a response of GetStageResult, or None if it has none."""
    if not result.HasField("errors"):
        return None
    errors = result.errors
    return ErrorEstimate(
        total=_decode_count(errors.total),
        by_site={part.name: _decode_count(part.count) for part in errors.by_site},
        by_class=tuple(_decode_count(part.count) for part in errors.by_class),
        review_count=errors.review_count,
    )


def _decode_count(message: site_pb2.CountEstimate) -> CountEstimate:
    return CountEstimate(message.estimate, message.low, message.high)
