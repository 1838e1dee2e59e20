"""A Flower app that trains on fedmend's corrected labels, and writes predictions for it.

It runs in Flower's own environment, so it uses fedmend only through a command and a file. Each
SuperNode's `--node-config` names `data` (the site's table), `home` (its fedmend directory) and
`client-agent` (that program).

The model is one logistic regression for each fold. A row is predicted by the one that did not train
on it, since a model that has fitted a wrong label no longer disputes it.
"""

import csv
import subprocess
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

CLASSES = ("benign", "malignant")
SCALING_BY_FEATURE = {  # A typical value and spread, which the sites agree on in advance.
    "worst radius": (16, 5),
    "worst texture": (25, 6),
    "worst smoothness": (0.13, 0.02),
    "worst concave points": (0.11, 0.07),
}
FOLD_COUNT = 5
LOCAL_STEP_COUNT = 30
LEARNING_RATE = 0.5

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def train_and_predict(grid, context):
    """Run FedAvg, then send the model to every site for its predictions."""
    site_count = context.run_config["site-count"]
    strategy = FedAvg(
        fraction_evaluate=0, min_train_nodes=site_count, min_available_nodes=site_count
    )
    weights = np.zeros((len(SCALING_BY_FEATURE) + 1, FOLD_COUNT))
    result = strategy.start(grid, ArrayRecord([weights]), context.run_config["round-count"])
    content = RecordDict({"arrays": result.arrays})
    messages = [Message(content, node, MessageType.EVALUATE) for node in grid.get_node_ids()]
    for reply in grid.send_and_receive(messages):
        if reply.has_error():
            raise RuntimeError(f"a site wrote no predictions: {reply.error.reason}")


@client_app.train()
def train_on_corrected_labels(message, context):
    """Take gradient steps on the site's rows, with the labels as reviewers have left them."""
    ids, inputs, folds = read_samples(context.node_config["data"])
    label_by_id = read_corrected_labels(context.node_config)
    targets = np.array([[CLASSES.index(label_by_id[sample_id])] for sample_id in ids])
    is_training = folds[:, None] != np.arange(FOLD_COUNT)
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    for _ in range(LOCAL_STEP_COUNT):
        residuals = (predict_risks(inputs, weights) - targets) * is_training
        weights = weights - LEARNING_RATE * inputs.T @ residuals / is_training.sum(0)
    reply = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": len(ids)})}
    return Message(RecordDict(reply), reply_to=message)


@client_app.evaluate()
def write_predictions(message, context):
    """Replace the file that `[predictions]` names in site.toml. It stays at the site."""
    ids, inputs, folds = read_samples(context.node_config["data"])
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    risks = predict_risks(inputs, weights)[np.arange(len(ids)), folds]
    path = Path(context.node_config["home"], "predictions.csv")
    with (partial_path := path.with_suffix(".partial")).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", *(f"p_{name}" for name in CLASSES)])
        writer.writerows(zip(ids, 1 - risks, risks, strict=True))
    partial_path.replace(path)  # The agent must never read half a file.
    return Message(RecordDict(), reply_to=message)


def read_corrected_labels(node_config):
    """Return each sample's label by its id, with the site's corrections applied."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "labels.csv")
        command = [node_config["client-agent"], "labels", "export", path]
        subprocess.run([*command, "--home", node_config["home"]], check=True)
        return {row["id"]: row["label"] for row in read_rows(path)}


def read_samples(path):
    """Return the ids, the (rows, features + 1) scaled inputs, and each row's fold."""
    rows = read_rows(Path(path))
    ids = [row["id"] for row in rows]
    features = np.array([[row[name] for name in SCALING_BY_FEATURE] for row in rows], float)
    centres, spreads = np.array(list(SCALING_BY_FEATURE.values())).T
    inputs = np.column_stack([(features - centres) / spreads, np.ones(len(rows))])
    return ids, inputs, np.array([zlib.crc32(text.encode()) % FOLD_COUNT for text in ids])


def read_rows(path):
    """Return the rows of the CSV file at `path`, as dictionaries."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def predict_risks(inputs, weights):
    """Return the (rows, folds) probability of the second class under each fold's model."""
    return 1 / (1 + np.exp(-inputs @ weights))
