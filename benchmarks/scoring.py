"""Time GPAEC scoring: 1,000 sites against the paper's method, then 100,000 sites from a file.

Times are CPU seconds on one thread, because idle BLAS threads spin and would be counted.
The large run writes 80 kB per site to a temporary directory.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy.linalg import cholesky, qr_delete, solve_triangular
from threadpoolctl import threadpool_limits

from fedmend.selection import gpaec_scores

PROBE_COUNT, SITE_COUNT, INDEX_COUNT = 10, 1_000, 2_000


def sample_probe(rng, site_count):
    """Return one probe's sketches: a low-rank part, as classes produce, plus per-site noise."""
    low_rank = rng.random((site_count, 10), np.float32) @ rng.standard_normal(
        (10, INDEX_COUNT), np.float32
    )
    return low_rank + rng.random((site_count, INDEX_COUNT), np.float32)


def compute_gram_matrices(sketches, losses):
    """Compute only each probe's Gram matrix, a lower bound on the cost of scoring."""
    return [probe @ probe.T for probe in sketches]


def score_by_rank_one_updates(sketches, losses):
    """Score as in section 4.4, with kernels averaged first and SciPy's Givens rotations."""
    kernel = np.zeros((SITE_COUNT, SITE_COUNT))
    for probe in sketches:
        centered = probe - probe.mean(axis=0)
        gram = centered @ centered.T
        squared_norms = gram.diagonal()
        kernel += (
            np.exp((2 * gram - squared_norms[:, None] - squared_norms) / squared_norms.mean())
            / PROBE_COUNT
        )
    upper = np.asfortranarray(cholesky(kernel + 1e-8 * np.eye(SITE_COUNT)))
    inconsistency, residual = np.empty(SITE_COUNT), np.empty(SITE_COUNT)
    for p in range(SITE_COUNT):
        reduced = np.empty((SITE_COUNT - 1, SITE_COUNT - 1), order="F")
        reduced[:, :p], reduced[:p, p:] = upper[:-1, :p], upper[:p, p + 1 :]
        if p < SITE_COUNT - 1:  # Equation 12: only the block after site p needs the update.
            rotations = np.eye(SITE_COUNT - p, order="F")
            _, block = qr_delete(rotations, upper[p:, p:], 0, which="col", check_finite=False)
            reduced[p:, p:] = block[:-1]
        right_hand_sides = np.delete([kernel[p], losses], p, axis=1).T
        k, f = solve_triangular(reduced, right_hand_sides, trans="T", check_finite=False).T
        inconsistency[p], residual[p] = 1 - k @ k, losses[p] - k @ f
    return inconsistency, residual


@threadpool_limits.wrap(1)
def time_call(function, *arguments, repeat_count):
    """Return the minimum CPU seconds of `repeat_count` calls of `function`, and its result."""
    durations = []
    for _ in range(repeat_count):
        start = time.process_time()
        result = function(*arguments)
        durations.append(time.process_time() - start)
    return min(durations), result


def score_file(path):
    """Return the CPU seconds with a possibly cold page cache and with a warm one, and peak GB."""
    sketches = np.load(path, mmap_mode="r")
    arguments = gpaec_scores, sketches, np.ones(sketches.shape[1])
    cold_seconds, warm_seconds = (time_call(*arguments, repeat_count=1)[0] for _ in range(2))
    return cold_seconds, warm_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def time_large_run(rng, site_count):
    """Write sketches of `site_count` sites to a file, and call `score_file` in a new process."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "sketches.npy"
        with path.open("wb") as file:
            header = {
                "descr": "<f4",
                "fortran_order": False,
                "shape": (PROBE_COUNT, site_count, INDEX_COUNT),
            }
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(PROBE_COUNT * site_count // SITE_COUNT):
                sample_probe(rng, SITE_COUNT).tofile(file)
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            return executor.submit(score_file, path).result()


def run_benchmark(large_site_count):
    """Return all metrics, with `large_site_count` sites in the memory-mapped run."""
    rng = np.random.default_rng(0)
    arguments = (
        np.stack([sample_probe(rng, SITE_COUNT) for _ in range(PROBE_COUNT)]),
        rng.uniform(0.5, 3, SITE_COUNT),
    )
    seconds, scores = time_call(gpaec_scores, *arguments, repeat_count=7)
    gram_seconds, _ = time_call(compute_gram_matrices, *arguments, repeat_count=7)
    rank_one_seconds, (inconsistency, residual) = time_call(
        score_by_rank_one_updates, *arguments, repeat_count=1
    )
    np.testing.assert_allclose(scores.inconsistency, inconsistency, rtol=1e-3)
    np.testing.assert_allclose(scores.loss_residual, residual, atol=1e-3)
    cold_seconds, warm_seconds, peak_gigabytes = time_large_run(rng, large_site_count)
    return {
        "seconds": seconds,
        "times_faster_than_rank_one": rank_one_seconds / seconds,
        "times_the_gram_products": seconds / gram_seconds,
        "large_sites": large_site_count,
        "large_times_the_time": cold_seconds / seconds,
        "large_again_times_the_time": warm_seconds / seconds,
        "large_peak_gigabytes": peak_gigabytes,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="10,000 sites in the large run")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    metrics = run_benchmark(10_000 if options.quick else 100_000)
    lines = (f"{name.replace('_', ' '):28}{value:,.6g}" for name, value in metrics.items())
    print(json.dumps(metrics) if options.json else "\n".join(lines))
