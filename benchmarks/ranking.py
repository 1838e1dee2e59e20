"""`fedmend.rank_labels` against cleanlab, which runs in an environment of its own.

With DATA, an .npz file that has `y_given` and `site`, it counts the errors that each ranking finds
from the same out-of-sample probabilities. Without, it times both on random rows.
"""

import argparse
import json
import subprocess
import time
import tracemalloc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pooled_cleanlab import CLEANLAB_REQUIREMENT, predict_out_of_sample

CLASS_COUNT = 10
SITE_COUNT = 20
REPEAT_COUNT = 3


def get_rankers(rows, in_peer):
    """Return, by name, functions that rank `rows`: cleanlab's if `in_peer`, or else fedmend's."""
    labels, probabilities = rows["labels"], rows["probabilities"]
    if not in_peer:
        from fedmend import rank_labels

        rank = partial(rank_labels, labels, probabilities)
        return {
            "rank_labels": partial(rank, sites=rows["sites"]),
            "rank_labels, no sites": rank,
            "rank_labels, equal values": partial(rank, sites=rows["sites"], error_values={}),
        }
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    if "true_labels" not in rows:
        options = {"return_indices_ranked_by": "self_confidence"}
        return {"find_label_issues": partial(find_label_issues, labels, probabilities, **options)}
    score = partial(get_label_quality_scores, labels, probabilities)
    return {
        "cleanlab": lambda: np.argsort(score()),
        "cleanlab, adjust_pred_probs": lambda: np.argsort(score(adjust_pred_probs=True)),
    }


def count_errors(rank, rows, review_count):
    """Return the errors among the first `review_count` rows, in all and by true class."""
    reviewed = rank()[:review_count]
    true_labels = rows["true_labels"][reviewed]
    fixed_classes = true_labels[rows["labels"][reviewed] != true_labels]
    by_class = np.bincount(fixed_classes, minlength=rows["probabilities"].shape[1])
    return {"fixed": len(fixed_classes), "by_class": by_class.tolist()}


def measure_cost(rank, rows):
    """Return the best time of `rank`, and its peak memory as a multiple of the probabilities'."""
    timings = []
    for _ in range(REPEAT_COUNT):
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        rank()
        timings.append((time.perf_counter() - start_time, time.process_time() - start_cpu_time))
    tracemalloc.start()
    rank()
    memory_ratio = tracemalloc.get_traced_memory()[1] / rows["probabilities"].nbytes
    tracemalloc.stop()
    seconds, cpu_seconds = np.min(timings, axis=0)
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "memory_ratio": memory_ratio}


def measure_rankers(rows, review_count, in_peer):
    """Print a line of JSON for each ranker."""
    for name, rank in get_rankers(rows, in_peer).items():
        has_truth = "true_labels" in rows
        result = count_errors(rank, rows, review_count) if has_truth else measure_cost(rank, rows)
        print(json.dumps({"ranking": name} | result), flush=True)


def read_rows(path):
    """Return the labels, sites and out-of-sample probabilities of the .npz file at `path`."""
    data = np.load(path)
    rows = {"labels": data["y_given"], "true_labels": data["y_train"], "sites": data["site"]}
    return rows | {"probabilities": predict_out_of_sample(data)}


def make_random_rows(row_count):
    """Return `row_count` rows, with a tenth of their labels drawn again."""
    rng = np.random.default_rng(0)
    true_labels, other_labels = rng.integers(CLASS_COUNT, size=(2, row_count))
    odds = np.exp(rng.normal(size=(row_count, CLASS_COUNT)) + 3 * np.eye(CLASS_COUNT)[true_labels])
    return {
        "labels": np.where(rng.random(row_count) < 0.1, other_labels, true_labels),
        "probabilities": odds / odds.sum(1, keepdims=True),
        "sites": rng.integers(SITE_COUNT, size=row_count),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", nargs="?")
    parser.add_argument("--reviews", type=int, default=300)
    parser.add_argument("--rows", type=int, default=1_000_000, help="without DATA")
    parser.add_argument("--in-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_peer:
        measure_rankers(dict(np.load(options.data)), options.reviews, in_peer=True)
        return
    from peers import get_peer_python

    rows = read_rows(options.data) if options.data else make_random_rows(options.rows)
    measure_rankers(rows, options.reviews, in_peer=False)
    with TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "rows.npz"), **rows)
        python = get_peer_python("cleanlab", CLEANLAB_REQUIREMENT)
        arguments = path, "--in-peer", "--reviews", str(options.reviews)
        subprocess.run([python, __file__, *arguments], check=True)


if __name__ == "__main__":
    main()
