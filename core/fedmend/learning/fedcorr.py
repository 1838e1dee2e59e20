"""FedCorr (Xu et al., CVPR 2022).

Screening makes several passes over all sites. A site whose predictions have a high local intrinsic
dimension (LID) is classified as noisy, and pseudo-labels its highest-loss rows. The clean sites
then fine-tune, and finally all sites train. The paper screens one site at a time; here a pass
takes a few rounds, since an update that is not averaged with others cannot be bounded.
"""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import Field as Option
lazy import torch

from fedmend.arrays import Array, Arrays, Bools, Floats, Ints
from fedmend.learning.aggregate import MAX_NORM_RATIO, Updates
from fedmend.learning.augment import apply_mixup, sample_beta
from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
from fedmend.learning.losses import compute_cross_entropy, encode_one_hot
from fedmend.learning.mixture import Mixture
from fedmend.robust_statistics import compute_lower_median
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Field, Fields

LID_NEIGHBOUR_COUNT = 20
"""The number of nearest neighbours from which a point's LID is estimated."""
MAX_LID_ROWS = 1_024
"""The cost of LID is quadratic in the rows, so a larger site measures it on a sample this size."""
MAX_CLEAN_NOISE_RATE = 0.1
"""A site whose estimated noise rate is at most this counts as clean."""
MIN_FINE_TUNING_SITES = 3
"""The fewest sites that fine-tune. With fewer, one site's influence could not be bounded."""
MIN_SITES_TO_WINSORIZE = 8
"""With this many LIDs, the smallest and the largest are clipped to their neighbours."""


class FedCorrOptions(TrainingOptions):
    """The options of `fedcorr`."""

    learning_rate: float = Option(0.15, gt=0)
    passes: int = Option(5, ge=1, le=1_000)
    """The number of screening passes over the sites."""
    screening: float = Option(0.25, gt=0, le=1)
    """The fraction of the rounds spent on screening."""
    fine_tuning: Fraction = 0.35
    """The fraction of the rounds in which only clean sites train."""
    proximal: float = Option(0.1, ge=0)
    """The weight of the proximal term during screening, per unit of a site's noise rate."""
    relabelled: Fraction = 0.5
    """The fraction of a site's high-loss rows that may be pseudo-labelled in each pass."""
    confidence: Fraction = 0.5
    """A prediction becomes a pseudo-label only if its probability exceeds this."""


class FedCorrMemory:
    """Mutable views of FedCorr's site memory. Pseudo-labels stay here, and never replace labels."""

    def __init__(self, context: TaskContext) -> None:
        site_data = context.site_data
        self.pseudo_labels = site_data.get_row_memory("fedcorr.guess", np.int16(-1))
        self.losses = site_data.get_row_memory("fedcorr.loss", np.float32(0))
        self.last_pass_indices = site_data.get_site_memory("fedcorr.pass", -1)
        self.measurement_counts = site_data.get_site_memory("fedcorr.measured", 0)
        self.mean_lids = site_data.get_site_memory("fedcorr.lid", 0.0)
        """The mean over passes. The paper's sum would favour a site that missed a pass."""
        self.high_loss_fractions = site_data.get_site_memory("fedcorr.suspect", 0.0)
        """The fraction of rows in the high-loss component: the noise rate, if the site is noisy."""
        self.noise_rates = site_data.get_site_memory("fedcorr.rate", 0.0)
        self._labels = site_data.labels

    def get_training_labels(self, row_indices: Ints) -> Ints:
        """Return the pseudo-label of each of `row_indices`, or its label if it has none."""
        pseudo_labels = self.pseudo_labels[row_indices]
        return np.where(pseudo_labels < 0, self._labels[row_indices], pseudo_labels)


class FedCorr(FedAvg):
    """Screening, fine-tuning on clean sites, and then training on all sites.

    The state adds the LID "threshold" and, per site, the reported "lid" and "suspect" (high-loss
    fraction) and "heard", the last pass in which the site replied, or -1.
    """

    Options = FedCorrOptions
    options: FedCorrOptions
    COORDINATOR_ONLY_KEYS = (*FedAvg.COORDINATOR_ONLY_KEYS, "lid", "suspect", "heard")

    @property
    def screening_round_count(self) -> int:
        return math.ceil(self.options.screening * self.round_count)

    @property
    def pass_count(self) -> int:
        """The number of screening passes."""
        return min(self.options.passes, self.screening_round_count)

    def get_pass_index(self, round_index: int) -> int:
        """Return the screening pass, `pass_count` in fine-tuning, and `pass_count + 1` after it."""
        if round_index < self.screening_round_count:
            return round_index * self.pass_count // self.screening_round_count
        rounds_since_screening = round_index - self.screening_round_count
        is_fine_tuned = rounds_since_screening >= self.options.fine_tuning * self.round_count
        return self.pass_count + is_fine_tuned

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        site_count = len(row_counts)
        return super().initialize_state(seed, row_counts) | {
            "lid": np.zeros(site_count),
            "suspect": np.zeros(site_count),
            "heard": np.full(site_count, -1),
            "threshold": np.array([np.finfo(float).max]),
        }

    def select_participants(
        self,
        state: Arrays,
        round_index: int,
        sites: Sequence[str],
        available_sites: Sequence[str],
        rng: np.random.Generator,
    ) -> Sequence[str]:
        site_indices = rng.permutation(np.flatnonzero(np.isin(sites, available_sites)))
        participant_count = self.count_participants(len(available_sites))
        pass_index = self.get_pass_index(round_index)
        if pass_index < self.pass_count:
            rounds_per_pass = self.screening_round_count // self.pass_count
            sites_per_round = math.ceil(len(available_sites) / rounds_per_pass)
            participant_count = max(participant_count, sites_per_round)
            is_screened = state["heard"][site_indices] == pass_index
            site_indices = site_indices[np.argsort(is_screened, kind="stable")]
        elif pass_index == self.pass_count:
            noise_rates = (state["suspect"] * (state["lid"] > state["threshold"]))[site_indices]
            lowest_rates = np.sort(noise_rates)[:MIN_FINE_TUNING_SITES]
            max_rate = max(MAX_CLEAN_NOISE_RATE, lowest_rates.max(initial=0))
            site_indices = site_indices[noise_rates <= max_rate]
        return [sites[index] for index in site_indices[:participant_count].tolist()]

    def get_reply_fields(self, round_index: int) -> Fields:
        if round_index >= self.screening_round_count:
            return super().get_reply_fields(round_index)
        return {
            **super().get_reply_fields(round_index),
            "lid": Field((), "float64", "The mean local intrinsic dimension of the predictions."),
            "suspect": Field((), "float64", "The share of the site's rows that have a high loss."),
        }

    def train_locally(self, context: TaskContext) -> Arrays:
        replicas, memory = self.create_replicas(context), FedCorrMemory(context)
        site_indices, round_index = context.site_indices, context.task.round
        pass_index = self.get_pass_index(round_index)
        is_screening = pass_index < self.pass_count
        starting_block_indices = np.flatnonzero(memory.last_pass_indices[site_indices] < pass_index)
        for block_index in starting_block_indices:
            self._start_pass(context, memory, site_indices[block_index])
        noise_rates = context.to_tensor(memory.noise_rates[site_indices]).float()
        proximal_weights = self.options.proximal * noise_rates
        for batch in self.iterate_batches(context):
            labels = context.to_tensor(memory.get_training_labels(batch.row_indices))
            targets = encode_one_hot(labels, self.network.class_count)
            inputs, targets = apply_mixup(context, batch.inputs, targets, sample_beta(context, 1))
            loss = compute_cross_entropy(replicas(inputs).logits, targets).mean(1)
            if is_screening:
                loss = loss + proximal_weights * replicas.compute_distance_from_start()
            replicas.apply_sgd_step(loss, self.get_learning_rate(round_index))
        if is_screening:
            for block_index in starting_block_indices:
                model = replicas.get_site_model(int(block_index))
                self._measure_site(context, memory, site_indices[block_index], model)
        return replicas.extract_updates() | {
            "lid": memory.mean_lids[site_indices],
            "suspect": memory.high_loss_fractions[site_indices],
        }

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        state = super().aggregate_updates(state, round_index, updates)
        pass_index = self.get_pass_index(round_index)
        if pass_index >= self.pass_count:
            return state
        reported = {name: updates.stack_field(name) for name in ("lid", "suspect")}
        for key, values in {**reported, "heard": pass_index}.items():
            state[key] = state[key].copy()
            state[key][updates.site_indices] = values
        if self.get_pass_index(round_index + 1) > pass_index:
            threshold = compute_lid_threshold(state["lid"][state["heard"] >= 0])
            state["threshold"] = np.array([threshold])
        return state

    def _start_pass(self, context: TaskContext, memory: FedCorrMemory, site_index: int) -> None:
        """Update a site's noise rate and pseudo-labels by the previous pass's LID threshold."""
        pass_index = self.get_pass_index(context.task.round)
        memory.last_pass_indices[site_index] = pass_index
        is_noisy = memory.mean_lids[site_index] > context.task.arrays["threshold"][0]
        noise_rate = memory.high_loss_fractions[site_index] * is_noisy
        memory.noise_rates[site_index] = noise_rate
        row_indices = context.site_data.get_training_row_indices(np.array([site_index]))
        # After fine-tuning, every row of a noisy site is a candidate.
        if pass_index <= self.pass_count or noise_rate <= MAX_CLEAN_NOISE_RATE:
            highest_loss_first = np.argsort(-memory.losses[row_indices], kind="stable")
            candidate_count = int(self.options.relabelled * noise_rate * len(row_indices))
            row_indices = row_indices[highest_loss_first[:candidate_count]]
        row_indices = row_indices[~context.site_data.reviewed[row_indices]]
        log_probabilities = self.network.predict_log_probabilities(
            context.task.arrays, context.inputs, row_indices
        )
        is_confident: Bools = np.exp(log_probabilities.max(1)) > self.options.confidence
        memory.pseudo_labels[row_indices[is_confident]] = log_probabilities.argmax(1)[is_confident]

    def _measure_site(
        self, context: TaskContext, memory: FedCorrMemory, site_index: int, model: Arrays
    ) -> None:
        """Record a site's losses, high-loss fraction and LID under its locally trained `model`."""
        row_indices = context.site_data.get_training_row_indices(np.array([site_index]))
        log_probabilities = self.network.predict_log_probabilities(
            model, context.inputs, row_indices
        )
        labels = memory.get_training_labels(row_indices)
        losses = -log_probabilities[np.arange(len(row_indices)), labels]
        memory.losses[row_indices] = losses
        is_high_loss = Mixture.fit(losses).predict_low_probability(losses) < 0.5
        memory.high_loss_fractions[site_index] = np.mean(is_high_loss)
        memory.measurement_counts[site_index] += 1
        lid = compute_mean_lid(np.exp(log_probabilities[:MAX_LID_ROWS]))
        deviation = lid - memory.mean_lids[site_index]
        memory.mean_lids[site_index] += deviation / memory.measurement_counts[site_index]


def compute_mean_lid(points: Floats) -> float:
    """Return the mean LID of the (rows, dimensions) `points`.

    A point's LID is -k / Σ log(dᵢ / dₖ), over the distances d₁ … dₖ to its k nearest neighbours.
    """
    coordinates = torch.from_numpy(points).double()
    neighbour_count = min(LID_NEIGHBOUR_COUNT, len(points) - 1)
    distances = torch.cdist(coordinates, coordinates)
    nearest_distances = distances.topk(neighbour_count + 1, largest=False).values[:, 1:] + 1e-6
    log_ratio_sums = (nearest_distances[:, -1:] / nearest_distances).log().sum(1)
    # Identical neighbours span no dimensions, though the formula would give infinity.
    return float(torch.where(log_ratio_sums > 0.1, neighbour_count / log_ratio_sums, 0).mean())


def compute_lid_threshold(lids: Array) -> float:
    """Return the LID above which a site is noisy, from a mixture fitted to the sites' `lids`.

    The values are clipped first, so that one outlier cannot occupy a component by itself.
    """
    lids = np.sort(lids.clip(0, 1e6))
    lids = lids.clip(0, MAX_NORM_RATIO * compute_lower_median(lids))
    if len(lids) >= MIN_SITES_TO_WINSORIZE:
        lids = lids.clip(lids[1], lids[-2])
    mixture = Mixture.fit(lids)
    candidates = np.linspace(mixture.means.min(), mixture.means.max(), 256)
    is_clean = mixture.predict_low_probability(candidates) >= 0.5
    return float(candidates[is_clean].max(initial=candidates[0]))
