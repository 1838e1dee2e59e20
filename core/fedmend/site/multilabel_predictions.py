"""The trained model's view of rows that have several labels, each read whole by one review.

A row is wrong if any of its labels is. The odds of that are about the sum of its labels' odds, so
the row gets one score, and to a selector it is a row of a two-class study: its class is whether it
has a finding, and the probability of that class is the one that gives the score.
"""

from functools import cached_property

import numpy as np
from scipy.special import expit, log_expit, logit, logsumexp

from fedmend.arrays import Floats, Ints
from fedmend.site import label_ranking
from fedmend.site.predictions import Predictions
from fedmend.study.label_task import UNKNOWN

PREVALENCE_EXPONENT = 0.5
"""The chance that an error gives a value goes as its prevalence to this power. At 1, as in
`label_ranking`, a rare finding is seldom invented; at 0, as often as it is missed. Labels that a
program extracts from reports have both kinds of error."""
_MIN_LOG_ODDS = -100.0
"""The log-odds of an error in an unknown label."""


class MultilabelPredictions(Predictions):
    """`Predictions` whose `log_probabilities` are (rows, labels, 2)."""

    @cached_property
    def loss(self) -> Floats:
        given = np.take_along_axis(self.log_probabilities, self._entries[..., None], 2)[..., 0]
        return np.asarray(-given.sum(1, where=self._entries != UNKNOWN))

    @cached_property
    def entropy(self) -> Floats:
        entropies = -np.vecdot(np.exp(self.log_probabilities), self.log_probabilities)
        return np.asarray(entropies.sum(1, where=self._entries != UNKNOWN))

    @cached_property
    def class_log_probabilities(self) -> Floats:
        prevalence = self.context.task.arrays["class.prevalence"][self.labels]
        scores = logsumexp(self._log_odds, 1) - np.log1p(-prevalence)
        signs = np.where(self.labels[:, None] == [0, 1], 1, -1)
        return np.asarray(log_expit(signs * (logit(prevalence) - scores)[:, None]))

    @cached_property
    def ranking(self) -> label_ranking.LabelRanking:
        arrays = self.context.task.arrays
        return label_ranking.rank_labels(
            self.labels,
            self.class_log_probabilities,
            arrays["class.prevalence"],
            arrays["class.error_values"],
        )

    @cached_property
    def priority(self) -> Floats:
        error_probabilities = expit(self._log_odds + np.log(label_ranking.REFERENCE_NOISE_RATE))
        return np.asarray(error_probabilities @ self.context.task.arrays["label.error_values"])

    @cached_property
    def predicted_labels(self) -> Ints:
        return np.asarray(self.log_probabilities.argmax(2))

    @cached_property
    def suspect_outputs(self) -> Ints:
        return np.asarray(self._log_odds.argmax(1))

    @cached_property
    def _entries(self) -> Ints:
        return self.context.site_data.labels[self.context.row_indices]

    @cached_property
    def _log_odds(self) -> Floats:
        """(rows, labels) log-odds of an error, up to a constant."""
        entries = self._entries
        prevalence = self.context.task.arrays["label.prevalence"][range(entries.shape[1]), entries]
        logits = self.context.network.label_task.to_logits(self.ranking_logits)
        log_odds = np.where(entries == 1, -logits, logits) + PREVALENCE_EXPONENT * np.log(
            prevalence
        )
        return np.asarray(np.where(entries == UNKNOWN, _MIN_LOG_ODDS, log_odds))
