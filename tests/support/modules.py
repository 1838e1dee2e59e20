"""The plain torch module that is equivalent to a network, as a reference for tests."""

from collections import OrderedDict
from copy import deepcopy

from torch import nn


def build_reference_module(network):
    """Return a new module with the parameter names and the device of `network`."""
    if not network.is_dense:
        return deepcopy(network.module)
    layers = OrderedDict()
    for name in network.layer_names:
        layers[f"before_{name}"] = nn.ReLU() if layers else nn.Flatten()
        layers[name] = nn.Linear(*reversed(network.weights.shapes[f"{name}.weight"]))
    return nn.Sequential(layers).to(network.device)
