"""The measures of the trained model that a selector can request from each site."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from fedmend.arrays import Array, Arrays, Ints
from fedmend.models.network import Network
from fedmend.site import head
from fedmend.site.label_ranking import BIN_MARGINS, BIN_SCORES, get_margin_bins, get_score_bins
from fedmend.site.measures import (
    ConfidentDisagreement,
    CountMeasure,
    HeadGradientMeasure,
    MeanMeasure,
    Measure,
)
from fedmend.site.multilabel_predictions import MultilabelPredictions
from fedmend.site.predictions import GivenPredictions, Predictions, predict_rows
from fedmend.site.task_context import TaskContext
from fedmend.study.classes import get_stratum_count
from fedmend.study.tasks import Fields

EARLY_ROUND_FRACTION = 1 / 16
"""The initial fraction of a stage's rounds whose models are averaged into the early model."""
_MAX_LOSS_ABOVE_UNIFORM = 3.0
"""Under privacy, a row's loss is clipped at this many nats above a uniform prediction's."""


def _count_classes(network: Network) -> int:
    return network.label_task.class_count


def _get_max_entropy(network: Network) -> float:
    """Return the clip on a row's entropy. Few rows are uncertain of more than a few labels."""
    return math.log(network.class_count)


def _get_max_loss(network: Network) -> float:
    return _get_max_entropy(network) + _MAX_LOSS_ABOVE_UNIFORM


def _find_first_two_guesses(predictions: Predictions) -> Array:
    log_probabilities = predictions.class_log_probabilities
    given = np.take_along_axis(log_probabilities, predictions.labels[:, None], 1)
    label_ranks = (log_probabilities > given).sum(1)
    return np.asarray(label_ranks[:, None] == [0, 1])


def _get_score_cells(predictions: Predictions) -> Ints:
    strata = predictions.labels % get_stratum_count(_count_classes(predictions.context.network))
    return strata * len(BIN_SCORES) + get_score_bins(predictions.ranking.score)


MEASURES: dict[str, Measure] = {
    "loss": MeanMeasure(
        description="The trained model's mean loss on the site's labels.",
        compute_rows=lambda predictions: predictions.loss,
        get_max_norm=_get_max_loss,
        budget_weights=(1, 1),
    ),
    "entropy": MeanMeasure(
        description="The mean entropy of the trained model's predictions.",
        compute_rows=lambda predictions: predictions.entropy,
        get_max_norm=_get_max_entropy,
        budget_weights=(0.5, 0.02),
    ),
    "head_gradient": HeadGradientMeasure(
        description="The mean gradient of the trained model's last layer.",
        compute_rows=lambda predictions: predictions.loss - predictions.entropy,
        get_max_norm=_get_max_loss,
        budget_weights=(1, 1),
    ),
    "agreement": MeanMeasure(
        description="The shares of labels that are the model's first and second guess.",
        get_shape=lambda _: (2,),
        compute_rows=_find_first_two_guesses,
        budget_weights=(0.4, 0.2),
    ),
    "mean_prediction": MeanMeasure(
        description="The trained model's mean predicted probabilities.",
        get_shape=lambda network: (_count_classes(network),),
        compute_rows=lambda predictions: np.exp(predictions.class_log_probabilities),
        budget_weights=(1.5, 0.02),
    ),
    "confident_disagreement": ConfidentDisagreement(
        description="How often labels contradict the quarter of predictions that are most "
        "confident, and how often random labels would.",
        get_shape=lambda _: (2,),
        budget_weights=(4, 0.1),
    ),
    "label_scores": CountMeasure(
        description="Unreviewed rows counted by label and by how strongly the model disputes it.",
        get_shape=lambda network: (get_stratum_count(_count_classes(network)), len(BIN_SCORES)),
        select_rows=lambda predictions: ~predictions.reviewed,
        get_cells=_get_score_cells,
        budget_weights=(3, 3),
    ),
    "disputed_by_label": CountMeasure(
        description="Unreviewed rows that the model disputes, counted by label.",
        get_shape=lambda network: (network.class_count,),
        select_rows=lambda predictions: ~predictions.reviewed & (predictions.ranking.score > 0),
        get_cells=lambda predictions: predictions.suspect_outputs,
        budget_weights=(0.2, 0.2),
    ),
    "suspects": CountMeasure(
        description="Unreviewed rows counted by the lead of the model's best other class.",
        get_shape=lambda _: BIN_MARGINS.shape,
        select_rows=lambda predictions: ~predictions.reviewed,
        get_cells=lambda predictions: get_margin_bins(predictions.ranking.margin),
        budget_weights=(3, 3),
    ),
    "reviewed": CountMeasure(
        description="How many of the site's rows have been reviewed.",
        select_rows=lambda predictions: predictions.reviewed,
        budget_weights=(0.5, 0.5),
    ),
    "disputed": CountMeasure(
        description="How many reviewed labels the model disputes.",
        select_rows=lambda predictions: predictions.reviewed & (predictions.ranking.score > 0),
        support="reviewed",
        budget_weights=(0.1, 1.5),
    ),
}


def get_reply_fields(measure_names: Iterable[str], network: Network) -> Fields:
    """Return the field of each of `measure_names`, which are keys of MEASURES."""
    return {name: MEASURES[name].get_field(network) for name in measure_names}


def compute_measures(context: TaskContext, measure_names: Collection[str]) -> Arrays:
    """Compute each of `measure_names`, with a leading site axis.

    Also stores the rows' ranking in the site's memory, for a grant that may follow.
    """
    predictions = _predict_and_rank(context, measure_names, "head_gradient" in measure_names)
    return {name: MEASURES[name].compute(predictions) for name in measure_names}


def sum_measures(context: TaskContext, measure_names: Collection[str]) -> Arrays:
    """Return `Measure.sum_patients` for each of `measure_names`, and store the rows' ranking."""
    predictions = _predict_and_rank(context, measure_names)
    weights = context.site_data.patient_weights[context.row_indices]
    return {name: MEASURES[name].sum_patients(predictions, weights) for name in measure_names}


def _predict_and_rank(
    context: TaskContext, measure_names: Collection[str], with_gradient: bool = False
) -> Predictions:
    """Run the task's model, and store the order of review that suits `measure_names`."""
    predictions_class = _get_predictions_class(context)
    if with_gradient:
        predictions = predictions_class(context, *head.predict_with_gradient(context))
    else:
        predictions = predictions_class(context, predict_rows(context, context.task.arrays))
    # Only a selector that has the histogram of scores can allow for weights.
    predictions.store_ranking(weights_random_slice="label_scores" in measure_names)
    return predictions


def _get_predictions_class(context: TaskContext) -> type[Predictions]:
    task = context.network.label_task
    if task.label_shape:
        return MultilabelPredictions
    is_given = context.site_data.predictions is not None
    return GivenPredictions if is_given and not (context.noise or task.is_ordered) else Predictions


def is_early_round(round_index: int, round_count: int) -> bool:
    """Return whether the model after `round_index` is averaged into the early model.

    Sites use the early model to detect memorized labels.
    """
    return round_index < EARLY_ROUND_FRACTION * round_count


def update_early_model(early_model: Arrays, model: Arrays, round_index: int) -> Arrays:
    """Return the running mean `early_model` updated with `model`, the result of `round_index`.

    A mean is used because momentum can make any single early model overshoot.
    """
    means = {
        key: early_model[key] + (model[key] - early_model[key]) / (round_index + 1)
        for key in ("weights", "buffers")
        if round_index
    }
    return model | means


def pack_early_model(early_model: Arrays) -> Arrays:
    """Prefix the keys of `early_model`, so that a task can carry it beside the trained model."""
    return {f"early.{key}": values for key, values in early_model.items()}


def build_evidence(measures: Arrays, network: Network, model: Arrays) -> Arrays:
    """Convert the sites' `measures` to `Situation.evidence`.

    "head_gradient" is replaced by the (sites,) "excess_loss" that it implies at `model`.
    """
    evidence = dict(measures)
    if (gradients := evidence.pop("head_gradient", None)) is not None:
        evidence["excess_loss"] = head.compute_excess_loss(gradients, network, model)
    return evidence
