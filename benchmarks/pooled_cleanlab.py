"""cleanlab and logistic regression with all sites' rows pooled: the reference for `audit`.

DATA is an .npz file with `y_given`. cleanlab runs in an environment of its own, on out-of-sample
probabilities from five folds that keep each patient's rows together.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

CLEANLAB_REQUIREMENT = "cleanlab==2.9.0"
MAX_TUNED_ROWS = 10_000
"""With more rows than this, the penalty hardly matters, and tuning it would take hours."""


def create_model(row_count):
    """Return a logistic regression on standardized features, for `row_count` training rows."""
    if row_count > MAX_TUNED_ROWS:
        return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1_000))
    return make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="neg_log_loss"))


def predict_out_of_sample(data):
    """Return the (rows, classes) probabilities of the training rows of the .npz `data`."""
    features, given = data["x_train"].astype(float), data["y_given"]
    groups = data["group"] if "group" in data else np.arange(len(given))
    model, folds = create_model(len(given)), GroupKFold(5)
    return cross_val_predict(
        model, features, given, groups=groups, cv=folds, method="predict_proba"
    )


def measure_cleanlab(path, review_count):
    """Return the errors in the first `review_count` rows of each ranking, and test scores."""
    from cleanlab.rank import get_label_quality_scores

    data = np.load(path)
    features, given, true = data["x_train"].astype(float), data["y_given"], data["y_train"]
    model, probabilities = create_model(len(given)), predict_out_of_sample(data)
    results = {}
    for name, adjusts in (("cleanlab", False), ("adjust_pred_probs", True)):
        quality = get_label_quality_scores(given, probabilities, adjust_pred_probs=adjusts)
        rows = np.argsort(quality)[:review_count]
        fixed_classes = true[rows][given[rows] != true[rows]]
        results[name] = {
            "fixed": len(fixed_classes),
            "by_class": np.bincount(fixed_classes, minlength=2).tolist(),
        }
    risks = model.fit(features, given).predict_proba(data["x_test"])[:, 1]
    return results | {
        "auroc": roc_auc_score(data["y_test"], risks),
        "balanced_accuracy": balanced_accuracy_score(data["y_test"], risks >= given.mean()),
    }


def run_command(measure, description):
    """Print `measure(DATA, reviews)`, by running the script again in cleanlab's environment."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--reviews", type=int, default=300)
    parser.add_argument("--in-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_peer:
        print(json.dumps(measure(options.data, options.reviews)))
    else:
        from peers import get_peer_python

        python = get_peer_python("cleanlab", CLEANLAB_REQUIREMENT)
        subprocess.run([python, *sys.argv, "--in-peer"], check=True)


if __name__ == "__main__":
    run_command(measure_cleanlab, __doc__)
