"""Linear layers separated by ReLUs, implemented without a torch module."""

from collections.abc import Sequence
from itertools import pairwise

lazy from torch import Tensor, nn

from fedmend.models.layout import Layout
from fedmend.models.network import BLOCK_VALUE_COUNT, MIN_BATCH_ROWS, Network, NetworkOutput


class DenseNetwork(Network):
    """A linear model or MLP.

    Its tensors and inputs may have a leading site axis, so that many sites compute at once.
    """

    is_dense = True

    def __init__(self, input_shape: tuple[int, ...], widths: Sequence[int]) -> None:
        """Define the layers by `widths`: the flattened input's, hidden ones, the class count."""
        self.layer_names = [f"layer{index}" for index in range(len(widths) - 1)]
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (fan_in, fan_out) in zip(self.layer_names, pairwise(widths), strict=True):
            shapes |= {f"{name}.weight": (fan_out, fan_in), f"{name}.bias": (fan_out,)}
        super().__init__(input_shape, widths[-1], Layout(shapes))
        self.head_name = self.layer_names[-1]
        self.sites_per_block = max(BLOCK_VALUE_COUNT // self.weight_count, 1)
        self.max_batch_rows = max(BLOCK_VALUE_COUNT // max(widths), MIN_BATCH_ROWS)

    def forward(
        self, tensors: dict[str, Tensor], inputs: Tensor, *, training: bool
    ) -> NetworkOutput:
        # Avoids torch.func, whose overhead is a third of a training step at these sizes.
        *hidden_layers, head = (
            (tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in self.layer_names
        )
        hidden = inputs.flatten(-len(self.input_shape))
        for layer in hidden_layers:
            hidden = _apply_linear(hidden, *layer).relu_()
        return NetworkOutput(_apply_linear(hidden, *head), hidden)

    def create_module(self) -> nn.Module:
        module = nn.Sequential()
        module.add_module("flatten", nn.Flatten())
        for index, name in enumerate(self.layer_names):
            if index:
                module.add_module(f"relu{index - 1}", nn.ReLU())
            fan_out, fan_in = self.weights.shapes[f"{name}.weight"]
            module.add_module(name, nn.Linear(fan_in, fan_out, device="meta"))
        return module.to_empty(device="cpu")  # This leaves torch's global generator unchanged.


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (inputs @ weight.mT).add_(bias.unsqueeze(-2))
