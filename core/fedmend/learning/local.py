"""Local training: one replica of the model per site of a block, updated together."""

from collections.abc import Mapping

lazy import torch
lazy from torch import Tensor

from fedmend.arrays import Array, Arrays
from fedmend.models.network import MODEL_KEYS, Network, NetworkOutput

MAX_GRADIENT_NORM = 3.0
"""Each site's gradient is clipped to this norm, so one learning rate is stable on any features."""


class Replicas:
    """`site_count` trainable copies of `model`, stored with a leading site axis."""

    def __init__(self, network: Network, model: Mapping[str, Array], site_count: int) -> None:
        self.network = network
        self._initial_model = {key: network.to_tensor(model[key]) for key in MODEL_KEYS}
        self._models = {
            key: flat.expand(site_count, -1).clone() for key, flat in self._initial_model.items()
        }
        self._tensors = network.unpack_model(self._models)
        self.parameters = [self._tensors[name] for name in network.weights.shapes]
        for parameter in self.parameters:
            parameter.requires_grad_()

    def __call__(self, inputs: Tensor, *, training: bool = True) -> NetworkOutput:
        """Apply each site's replica to its (sites, batch, ...) `inputs`, keeping both axes."""
        if self.network.is_dense:
            return self.network.forward(self._tensors, inputs, training=training)
        # Other networks have one site per block, and do not accept a site axis.
        tensors = {name: tensor.squeeze(0) for name, tensor in self._tensors.items()}
        output = self.network.forward(tensors, inputs[0], training=training)
        return NetworkOutput(output.logits[None], output.hidden[None])

    def apply_sgd_step(
        self, losses: Tensor, learning_rate: float, *extra_parameters: Tensor
    ) -> None:
        """Take one SGD step on the (sites,) `losses`, with each site's gradient norm clipped.

        `extra_parameters`, each (sites, ...), are updated too. They do not count towards the norm,
        but are scaled by the same clipping factor.
        """
        output_gradients = torch.ones_like(losses)
        self.apply_output_gradients(losses, output_gradients, learning_rate, *extra_parameters)

    def apply_output_gradients(
        self,
        outputs: Tensor,
        output_gradients: Tensor,
        learning_rate: float,
        *extra_parameters: Tensor,
    ) -> None:
        """Like `apply_sgd_step`, for a loss whose gradient at `outputs` is `output_gradients`."""
        parameters = [*self.parameters, *extra_parameters]
        # A scalar avoids `grad_outputs`, for which torch imports sympy, taking half a second.
        surrogate_loss = (outputs * output_gradients).sum()
        gradients = torch.autograd.grad(surrogate_loss, parameters, materialize_grads=True)
        with torch.no_grad():
            norms = [_compute_norms(gradient) for gradient in gradients[: len(self.parameters)]]
            total_norms = _compute_norms(torch.stack(norms, 1))
            step_sizes = learning_rate * (MAX_GRADIENT_NORM / total_norms).clamp(max=1)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                broadcast_step_sizes = step_sizes.view(-1, *[1] * (gradient.ndim - 1))
                parameter.addcmul_(gradient, broadcast_step_sizes, value=-1)

    def compute_distance_from_start(self) -> Tensor:
        """Return the (sites,) L2 distances from the initial weights, as a differentiable tensor."""
        initial_parameters = self.network.weights.unpack_tensors(self._initial_model["weights"])
        pairs = zip(self.parameters, initial_parameters.values(), strict=True)
        distances = [_compute_norms(current - initial) for current, initial in pairs]
        return _compute_norms(torch.stack(distances, 1))

    def get_site_model(self, block_index: int) -> Arrays:
        """Return the current model of the site at `block_index`. It may share replica memory."""
        return {key: flat[block_index].numpy(force=True) for key, flat in self._models.items()}

    def extract_updates(self) -> Arrays:
        """Return each site's change in "weights" and "buffers", and its current "counters".

        The subtraction is in place, so the replicas must not be used afterwards.
        """
        with torch.no_grad():
            for key in ("weights", "buffers"):
                self._models[key] -= self._initial_model[key]
        return {key: flat.numpy(force=True) for key, flat in self._models.items()}


def _compute_norms(values: Tensor) -> Tensor:
    """Return the (sites,) L2 norms of (sites, ...) `values`."""
    norms: Tensor = torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)))
    return norms
