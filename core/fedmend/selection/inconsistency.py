"""GPAEC's Gaussian process over sites' gradient sketches.

Kim, "Client-level Active Error Correction in Distributed Learning", AAAI 2026, equations 5 to 8.

The paper leaves each site out in turn. One factorization gives the same numbers: with
A = (K + σ²I)⁻¹, site p's inconsistency is 1 / A[p, p] - σ², and its loss minus the
reconstruction from the other sites' losses f is (Af)[p] / A[p, p].
"""

import builtins
import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import get_blas_funcs, lapack

from fedmend.arrays import Array, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.seeds import create_generator
from fedmend.selection.base import MapFunction

NOISE_VARIANCE = 1e-8
"""σ², which is added to the kernel's diagonal."""
MAX_GROUP_SIZE = 1_000
"""More sites are split at random into groups, with one Gaussian process each (section 4.4)."""
MIN_SINGLE_PRECISION_SITES = 200
"""Smaller groups always use float64, because float32 would save too little time."""
MIN_SINGLE_PRECISION_INCONSISTENCY = 1e-3
"""A group with a smaller inconsistency is rescored in float64. The float32 error is about 1e-7."""
_GROUPS_PER_PASS = 10
"""The number of groups that one pass over a memory-mapped file reads into memory."""


@dataclass(frozen=True)
class Scores:
    """GPAEC's leave-one-out scores."""

    inconsistency: Floats
    """(sites,) predictive variance of each site given the others, from 0 to 1."""
    loss_residual: Floats
    """(sites,) reported loss minus the loss predicted from the other sites."""


@dataclass(frozen=True)
class GroupScores(Scores):
    """The scores of one group of sites, with its kernel."""

    kernel: Floats
    """(sites, sites) mean over probes. Only the lower triangle is valid."""


def gpaec_scores(
    sketches: ArrayLike, losses: ArrayLike, seed: int = 0, map: MapFunction = map
) -> Scores:
    """Compute each site's inconsistency and loss residual.

    Args:
        sketches: (probes, sites, indices) gradient entries. They are read a few groups at a time,
            so they can be a `numpy.memmap` that is much larger than memory.
        losses: (sites,) mean losses.
        seed: Seeds the split into groups, if there are more than MAX_GROUP_SIZE sites.
        map: Applies the scoring function to the groups. Pass `Executor.map` to parallelize it.

    Raises:
        InvalidError: A shape is wrong, or a value is not finite.
    """
    sketches, losses = np.asanyarray(sketches), np.asarray(losses, dtype=np.float64)
    if sketches.ndim != 3 or not sketches.size or losses.shape != sketches.shape[1:2]:
        raise InvalidError(
            "sketches must have the shape (probes, sites, indices) and losses (sites,), "
            f"none of them zero; got {sketches.shape} and {losses.shape}"
        )
    if not (is_finite := np.isfinite(losses)).all():
        index = is_finite.argmin()
        raise InvalidError(f"losses must be finite; losses[{index}] is {losses[index]}")
    scores = Scores(np.empty_like(losses), np.empty_like(losses))
    for site_indices, group_scores in score_groups(sketches, losses, seed, map):
        scores.inconsistency[site_indices] = group_scores.inconsistency
        scores.loss_residual[site_indices] = group_scores.loss_residual
    return scores


def score_groups(
    sketches: Array,
    losses: Floats,
    seed: int,
    map: MapFunction = map,
    noise_stds: Floats | None = None,
) -> Iterator[tuple[Ints, GroupScores]]:
    """Split the sites into random groups, and yield each group's ascending indices and scores.

    `noise_stds` is the (sites,) standard deviation of the privacy noise in each entry of
    `sketches`, if any. The other parameters are those of `gpaec_scores`.
    """
    shuffled_indices = create_generator(seed, "groups").permutation(len(losses))
    group_count = math.ceil(len(losses) / MAX_GROUP_SIZE)
    groups = [np.sort(group) for group in np.array_split(shuffled_indices, group_count)]
    group_sketches: Iterable[Array] = [sketches]
    if group_count > 1:
        # Only the built-in `map` is known to score each group before it reads the next.
        group_sketches = _iterate_group_sketches(sketches, groups, reuse_buffer=map is builtins.map)
    if noise_stds is not None and noise_stds.any():
        columns = [np.stack([losses[group], noise_stds[group]]) for group in groups]
        return zip(groups, map(_score_noisy_group, group_sketches, columns), strict=True)
    group_losses = [losses[group] for group in groups]
    return zip(groups, map(score_group, group_sketches, group_losses), strict=True)


def score_group(sketches: Array, losses: Floats) -> GroupScores:
    """Score one group from its (probes, sites, indices) `sketches` and (sites,) `losses`."""
    if sketches.dtype == np.float32 and len(losses) >= MIN_SINGLE_PRECISION_SITES:
        scores = _score_leave_one_out(_compute_mean_kernel(sketches, np.float32), losses)
        if scores and scores.inconsistency.min() > MIN_SINGLE_PRECISION_INCONSISTENCY:
            return scores
    kernel = _compute_mean_kernel(_rescale_probes(sketches), np.float64)
    scores = _score_leave_one_out(kernel, losses)
    assert scores, "σ² exceeds the float64 rounding error, so the kernel is positive definite"
    return scores


def _score_noisy_group(sketches: Array, columns: Floats) -> GroupScores:
    """Score one group from noisy `sketches`. `columns` is (2, sites): losses and `noise_stds`."""
    losses, noise_stds = columns.astype(np.float64)
    kernel = sum(_compute_denoised_kernel(probe, noise_stds) for probe in sketches) / len(sketches)
    # Denoised distances need not be Euclidean, so the kernel can be indefinite. Shrinking it toward
    # the identity mirrors its smallest eigenvalue. At 0, all inconsistencies would be 0.
    shift = 2 * max(-float(np.linalg.eigvalsh(kernel)[0]), 0)
    scores = _score_leave_one_out((kernel + shift * np.eye(len(losses))) / (1 + shift), losses)
    assert scores, "the kernel has no negative eigenvalue, so σ² makes it positive definite"
    return scores


def _compute_denoised_kernel(probe: Array, noise_stds: Floats) -> Floats:
    """Return equation 6 for one (sites, indices) `probe`, less the noise in each distance."""
    site_count, index_count = probe.shape
    centered = probe - probe.mean(axis=0, dtype=np.float64)
    squared_norms = np.vecdot(centered, centered)
    noise_norms = index_count * noise_stds**2  # The expected squared norm of each site's noise.
    variance = squared_norms.mean() - (1 - 1 / site_count) * noise_norms.mean()
    # A bandwidth below the standard error of a squared distance would only amplify the noise.
    variance = max(variance, 2 * noise_norms.mean() * math.sqrt(2 / index_count), 1e-300)
    squared_norms -= noise_norms
    distances = squared_norms[:, None] + squared_norms - 2 * centered @ centered.T
    np.fill_diagonal(distances, 0)
    return np.asarray(np.exp(-np.maximum(distances, 0) / variance))


def _iterate_group_sketches(
    sketches: Array, groups: list[Ints], *, reuse_buffer: bool
) -> Iterator[Array]:
    """Yield `sketches[:, group]` for each of `groups`, of which the first is the largest.

    A group's rows are scattered over a memory-mapped file, so each pass reads several groups.
    With `reuse_buffer`, a yielded array is valid only until the next is requested. That avoids the
    page faults of new buffers, which can add a quarter to the scoring time.
    """
    groups_per_pass = _GROUPS_PER_PASS if isinstance(sketches, np.memmap) else 1
    shape = (groups_per_pass, len(sketches), len(groups[0]), sketches.shape[2])
    buffer = None
    for pass_groups in batched(groups, groups_per_pass, strict=False):
        if buffer is None or not reuse_buffer:
            buffer = np.empty(shape, sketches.dtype)
        yield from _copy_groups(sketches, pass_groups, buffer)


def _copy_groups(sketches: Array, groups: Sequence[Ints], buffer: Array) -> list[Array]:
    """Copy `sketches[:, group]` for each of `groups` into `buffer`, and return views of it."""
    copies = [buffer[index, :, : len(group)] for index, group in enumerate(groups)]
    for probe_index, probe in enumerate(sketches):
        for copy, group in zip(copies, groups, strict=True):
            copy[probe_index] = probe[group]
        _release_pages(sketches)
    return copies


def _release_pages(array: Array) -> None:
    """Release the resident pages of a memory-mapped `array`, to bound the process's memory."""
    # A copy-on-write mapping would lose its changes.
    if isinstance(array, np.memmap) and array.mode not in (None, "c"):
        array._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]


def _rescale_probes(sketches: Array) -> Iterator[Floats]:
    """Yield each probe scaled so that its squares cannot overflow. The kernel is invariant."""
    for probe_index, probe in enumerate(sketches):
        max_magnitude = max(float(probe.max()), -float(probe.min()))
        if not math.isfinite(max_magnitude):
            raise InvalidError(f"sketches must be finite; probe {probe_index} has NaN or infinity")
        yield np.ldexp(probe, -math.frexp(max_magnitude)[1], dtype=np.float64)


def _compute_mean_kernel(probes: Iterable[Array], dtype: type[np.floating[Any]]) -> Floats:
    """Average equation 6 over `probes`. Overflow gives NaN, which fails the factorization."""
    syrk = get_blas_funcs("syrk", dtype=dtype)
    kernel: Any = 0
    probe_count = 0
    with np.errstate(all="ignore"):
        for probe in probes:
            centered = probe - probe.mean(axis=0)
            squared_norms = np.einsum("ij,ij->i", centered, centered)
            variance = squared_norms.mean()
            # Identical sketches have a kernel of ones at any bandwidth.
            inverse_bandwidth = 1 / variance if variance else 0
            exponent = syrk(2 * inverse_bandwidth, centered.T, trans=1, lower=1)
            squared_norms *= inverse_bandwidth
            exponent -= squared_norms[:, None]
            exponent -= squared_norms
            kernel += np.exp(exponent, out=exponent)
            probe_count += 1
    kernel /= probe_count
    np.fill_diagonal(kernel, 1)
    return np.asarray(kernel)


def _score_leave_one_out(kernel: Floats, losses: Floats) -> GroupScores | None:
    """Return the scores, or None if rounding errors have made `kernel` indefinite."""
    regularized_kernel = kernel.astype(np.float64, order="F")
    np.fill_diagonal(regularized_kernel, 1 + NOISE_VARIANCE)
    factor, error_code = lapack.dpotrf(regularized_kernel, lower=True, overwrite_a=True)
    if error_code:
        return None
    solution, _ = lapack.dpotrs(factor, losses.astype(np.float64), lower=True)
    inverse_factor, _ = lapack.dtrtri(factor, lower=True, overwrite_c=True)
    precisions = np.einsum("ij,ij->j", inverse_factor, inverse_factor)
    inconsistency = np.maximum(1 / precisions - NOISE_VARIANCE, 0)
    return GroupScores(inconsistency, solution / precisions, kernel)
