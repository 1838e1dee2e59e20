"""Federated learning that spends scarce expert review where labels are wrong.

These names are the public Python API, which docs/python.md describes. Each is imported on first
use. The sub-packages hold what the coordinator, the agent and the simulator share.
"""

lazy from fedmend.api.model import Model, load_model
lazy from fedmend.api.ranking import rank_labels
lazy from fedmend_agent.client import SiteClient
lazy from fedmend_workbench.api.estimator import FederatedClassifier
lazy from fedmend_workbench.api.simulation import SimulationResults, simulate

__all__ = [
    "FederatedClassifier",
    "Model",
    "SimulationResults",
    "SiteClient",
    "load_model",
    "rank_labels",
    "simulate",
]
