"""A live four-site study on given probabilities, against `rank_labels` on the pooled rows.

    python benchmarks/given_predictions.py cifar10-resnet50.npz --reviews 900 --sites 0 1 2 3

The archive has `x_train`, `y_train` (true labels), `y_given` and `site`. The probabilities are
5-fold out-of-sample ones of a logistic regression on all its rows. Reviewers are simulated.
"""

import argparse
import asyncio
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.federation import Federation
from tests.support.given_predictions import PredictedRows, create_study, review_until_complete


def load_rows(path, sites):
    """Return the rows of `sites` or, if that is None, of all sites merged into four."""
    with np.load(path) as archive:
        features = archive["x_train"].astype(np.float32)
        labels, true_labels, row_sites = (archive[key] for key in ("y_given", "y_train", "site"))
    model = make_pipeline(StandardScaler(), LogisticRegression())
    probabilities = cross_val_predict(model, features, labels, cv=5, method="predict_proba")
    if sites is None:
        return PredictedRows(labels, true_labels, probabilities, row_sites % 4)
    mask = np.isin(row_sites, sites)
    return PredictedRows(labels[mask], true_labels[mask], probabilities[mask], row_sites[mask])


async def count_live_fixes(rows, options):
    with tempfile.TemporaryDirectory() as directory:
        federation = Federation(Path(directory))
        try:
            stage_size = options.reviews // options.stages
            await create_study(federation, rows, options.stages, stage_size, options.epsilon)
            federation.start_agents()
            _, reviewed = await review_until_complete(federation, rows)
        finally:
            await federation.stop()
    return int((rows.labels != rows.true_labels)[reviewed].sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archive", type=Path)
    parser.add_argument("--sites", type=int, nargs=4, help="default: all, merged into four")
    parser.add_argument("--reviews", type=int, default=900)
    parser.add_argument("--stages", type=int, default=3)
    parser.add_argument("--epsilon", type=float, default=math.inf)
    options = parser.parse_args()
    rows = load_rows(options.archive, options.sites)
    live_count = asyncio.run(count_live_fixes(rows, options))
    pooled_count = rows.count_pooled_fixes(options.reviews)
    print(f"live {live_count:,}, pooled {pooled_count:,}: {live_count / pooled_count:.1%}")


if __name__ == "__main__":
    main()
