"""Synthetic sites for tests of `audit`, with random scores instead of a trained model."""

import json
from dataclasses import replace

import numpy as np
from scipy.special import expit

from fedmend.site import label_ranking, output_filter, worklist
from fedmend.study.classes import get_stratum_count
from fedmend.study.ledger import GrantState
from tests.support.situations import make_selector, make_situation


class SyntheticConsortium:
    """One site per entry of `error_rates`. Scores are near +2.5 if a label is wrong, else -2.5.

    The sites at `idle_indices` report the errors that they find, but correct none. At the sites at
    `shifted_indices`, the model disputes a third of the correct labels. With a `prevalence` of two
    classes, each entry of `error_rates` may be a pair: the rate among each label.
    """

    def __init__(
        self,
        error_rates,
        row_count=1_000,
        seed=0,
        idle_indices=(),
        shifted_indices=(),
        prevalence=(0.1,) * 10,
    ):
        self.rng = np.random.default_rng(seed)
        shape = (len(error_rates), row_count)
        self.prevalence = np.array(prevalence)
        self.labels = np.random.default_rng(seed + 1).choice(len(prevalence), shape, p=prevalence)
        rates = np.broadcast_to(
            np.reshape(error_rates, (shape[0], -1)), (shape[0], len(prevalence))
        )
        self.is_wrong = self.rng.random(shape) < np.take_along_axis(rates, self.labels, 1)
        self.error_values = np.ones(len(prevalence))
        self.difficulty = self.rng.normal(0, 1.6, shape)
        self.difficulty[list(shifted_indices)] += 1.8
        self.is_reviewed = np.zeros_like(self.is_wrong)
        self.idle_indices = idle_indices
        self.grants, self.memory, self.stage = (), {}, 1
        self._sample_margins()

    def compute_evidence(self):
        """Return the evidence that honest sites would send."""
        site_count, margin = len(self.is_wrong), self.margin
        class_count, is_disputed = len(self.prevalence), margin > 0
        histograms = np.zeros(
            (site_count, get_stratum_count(class_count), len(label_ranking.BIN_SCORES)), int
        )
        cells = (
            np.arange(site_count)[:, None],
            self.labels % histograms.shape[1],
            label_ranking.get_score_bins(margin),
        )
        np.add.at(histograms, cells, ~self.is_reviewed)
        one_hot = self.labels[..., None] == np.arange(class_count)
        is_confident = self.difficulty <= np.quantile(self.difficulty, 0.25, axis=1, keepdims=True)
        loss, excess_loss = np.logaddexp(0, margin).mean(1), (margin * expit(margin)).mean(1)
        disputed_fractions = (margin > 0).mean(1)
        sketches = np.random.default_rng(0).normal(size=(site_count, 2, 30))
        return {
            "sketches": sketches.astype(np.float32),
            "loss": loss,
            "entropy": loss - excess_loss,
            "excess_loss": excess_loss,
            "agreement": np.column_stack([1 - disputed_fractions, disputed_fractions / 3]),
            "mean_prediction": one_hot.mean(1),
            "confident_disagreement": np.column_stack(
                [is_disputed.mean(1, where=is_confident), np.ones(site_count)]
            ),
            "label_scores": output_filter.round_counts(
                histograms, [f"s{index}" for index in range(site_count)]
            ),
            "disputed_by_label": one_hot.sum(1, where=(is_disputed & ~self.is_reviewed)[..., None]),
            "reviewed": self.is_reviewed.sum(1),
            "disputed": (self.is_reviewed & (margin > 0)).sum(1),
        }

    def build_situation(self, reviews, later_reviews=0, forged_evidence=None, **overrides):
        """Return the current situation. `forged_evidence` is {name: {site index: false value}}."""
        evidence = self.compute_evidence()
        for name, values in (forged_evidence or {}).items():
            for site_index, value in values.items():
                evidence[name][site_index] = value
        fields = {
            "room": (~self.is_reviewed).sum(1),
            "rows": np.full(len(self.is_wrong), self.is_wrong.shape[1]),
            "stage": self.stage,
            "later_reviews": later_reviews,
            "grants": self.grants,
            "memory": self.memory,
            "classes": tuple(f"class-{index}" for index in range(len(self.prevalence))),
            "class_counts": np.array(
                [np.bincount(row, minlength=len(self.prevalence)) for row in self.labels]
            ),
            "error_values": self.error_values,
        }
        return make_situation(reviews=reviews, evidence=evidence, **fields | overrides)

    def apply_selection(self, selection, **grant_handlers):
        """Review each grant and end the stage.

        `grant_handlers` maps a site's name to a function that returns its updated grant instead.
        """
        self.grants += tuple(
            grant_handlers.get(grant.site, self._review_grant)(grant) for grant in selection.grants
        )
        self.memory = json.loads(json.dumps(selection.memory, allow_nan=False))
        self.stage += 1
        self._sample_margins()

    def run_stages(self, stage_count, reviews_per_stage, **grant_handlers):
        """Run `audit` for `stage_count` stages, and return the selections."""
        selections = []
        for stage in range(1, stage_count + 1):
            charged_count = sum(grant.reviewed + grant.reserved for grant in self.grants)
            situation = self.build_situation(
                stage * reviews_per_stage - charged_count, (stage_count - stage) * reviews_per_stage
            )
            selections.append(make_selector("audit").select(situation))
            self.apply_selection(selections[-1], **grant_handlers)
        return selections

    def _sample_margins(self):
        jitter = self.rng.normal(0, 0.3, self.is_wrong.shape)
        self.margin = np.where(self.is_wrong, 1, -1) * (2.5 - self.difficulty) + jitter

    def _review_grant(self, grant):
        site_index = int(grant.site[1:])
        scores, labels = self.margin[site_index], self.labels[site_index]
        weights = label_ranking.compute_sampling_weights(scores, self.prevalence[labels])
        memory = {"row.priority": scores, "row.lot": self.rng.exponential(1 / weights)}
        row_indices = worklist.select_rows(memory, labels, ~self.is_reviewed[site_index], grant)
        is_wrong, is_random = (
            self.is_wrong[site_index],
            np.arange(len(row_indices)) < grant.random_slice,
        )
        tally = worklist.count_changes(grant, labels[row_indices], is_wrong[row_indices], is_random)
        self.is_reviewed[site_index, row_indices] = True
        is_wrong[row_indices] &= site_index in self.idle_indices
        completed = grant.with_progress(len(row_indices)).transition_to(GrantState.COMPLETED)
        return replace(completed, tally=output_filter.filter_tally(len(row_indices), tally))


def get_scores(selection, name):
    """Return the score `name` of every site in `selection`, as an array."""
    return np.array([scores[name] for scores in selection.scores.values()])
