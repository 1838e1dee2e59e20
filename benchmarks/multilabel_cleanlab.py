"""cleanlab's multi-label ranking with all sites' rows pooled: the reference for `audit`.

DATA is an .npz file whose `y_train` and `y_given` are (rows, labels), with a test set, so that the
rows here are the ones that a scenario on it reviews. cleanlab runs in an environment of its own, on
out-of-sample probabilities from five folds that keep each patient's rows together.
"""

import numpy as np
from pooled_cleanlab import run_command
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import scale

PENALTIES = (300, 100, 30, 10)


def predict_label(features, given, groups):
    """Return one label's out-of-sample probabilities, at the penalty with the least loss."""
    candidates = [
        cross_val_predict(
            LogisticRegression(alpha=penalty, max_iter=500),
            features,
            given,
            groups=groups,
            cv=GroupKFold(5),
            method="predict_proba",
        )[:, 1]
        for penalty in PENALTIES
    ]
    return min(candidates, key=lambda probabilities: log_loss(given, probabilities))


def measure_cleanlab(path, review_count):
    """Return the wrong labels in the first `review_count` rows of cleanlab's ranking."""
    from cleanlab.multilabel_classification.rank import get_label_quality_scores

    data = np.load(path)
    features, given = scale(data["x_train"].astype(float)), data["y_given"]
    groups = data["group"] if "group" in data else np.arange(len(given))
    probabilities = np.column_stack([predict_label(features, column, groups) for column in given.T])
    label_lists = [np.flatnonzero(row).tolist() for row in given]
    rows = np.argsort(get_label_quality_scores(label_lists, probabilities))[:review_count]
    is_wrong = given != data["y_train"]
    return {"errors": int(is_wrong.sum()), "fixed": int(is_wrong[rows].sum())}


if __name__ == "__main__":
    run_command(measure_cleanlab, __doc__)
