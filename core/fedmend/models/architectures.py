"""Construction of the network that a study file's `[model]` table describes."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

lazy import torch
lazy from torch import nn

from fedmend.errors import InvalidError, LimitError
from fedmend.models.dense import DenseNetwork
from fedmend.models.encoders.store import EncoderStore
from fedmend.models.given import GivenNetwork
from fedmend.models.network import Network
from fedmend.study.model_spec import ModelSpec
from fedmend.study.spec import StudySpec
from fedmend.user_code import ModelSource
lazy from fedmend.models import pretrained
lazy from fedmend.models.module_network import ModuleNetwork

MAX_WEIGHT_COUNT = 1 << 28
"""The upper bound on a model's trainable weights: 1 GiB of float32."""
_CNN_CHANNEL_COUNTS = (32, 64, 64)
"""The output channels of each convolution in the GPAEC paper's small network."""

type ModelFactory = Callable[[tuple[int, ...], int], nn.Module]
"""Builds a custom model from the shape of one sample and the class count."""


def build_network(
    spec: StudySpec, sources: Mapping[str, ModelSource], encoders: EncoderStore | None = None
) -> Network:
    """Build the network for `spec.model`.

    Args:
        spec: The study.
        sources: This machine's factories of custom models and files of weights, by name.
        encoders: Where `model.encoder` may come from. None: anywhere.

    Raises:
        InvalidError: The custom model or the pretrained weights are missing or do not fit.
        LimitError: The model has more than `MAX_WEIGHT_COUNT` trainable weights.
    """
    if spec.model.kind == "given":
        _check_given_study(spec)
        network: Network = GivenNetwork(spec.data.input_shape, len(spec.classes))
    elif spec.model.encoder:
        network = pretrained.build_from_encoder(spec, encoders or EncoderStore())
    elif spec.model.name:
        network = _build_custom_network(spec, sources)
    else:
        network = _build_standard_network(spec)
        if spec.model.weights_digest:
            network = pretrained.build_from_file(spec, network.create_module(), sources)
    _check_weight_count(network.weight_count)
    if spec.model.train is not None and not network.is_pretrained:
        raise InvalidError("model.train selects among pretrained layers; set model.weights")
    if spec.model.standardize is False:
        network.set_scaling(None, spec.data.input_shape)
    network.label_task = spec.label_task
    return network


def build_dense_network(
    input_shape: tuple[int, ...], hidden_widths: Sequence[int], class_count: int
) -> DenseNetwork:
    """Return the linear model or MLP with `hidden_widths`."""
    return DenseNetwork(input_shape, [math.prod(input_shape), *hidden_widths, class_count])


def _build_standard_network(spec: StudySpec) -> Network:
    input_shape, class_count = spec.data.input_shape, len(spec.classes)
    if spec.model.kind != "cnn" and not spec.model.batch_norm:
        network = build_dense_network(input_shape, _get_hidden_widths(spec.model), class_count)
        _check_weight_count(network.weight_count)
        return network
    with torch.device("meta"):  # Count first, so that an oversized model allocates no memory.
        _check_weight_count(_count_weights(_build_module(spec.model, input_shape, class_count)))
    module = _build_module(spec.model, input_shape, class_count)
    return ModuleNetwork(module, input_shape, class_count)


def _build_custom_network(spec: StudySpec, sources: Mapping[str, ModelSource]) -> Network:
    if not callable(factory := sources.get(name := spec.model.name or "")):
        raise InvalidError(f"the custom model {name!r} is not set up on this machine")

    def build_module() -> nn.Module:
        if not isinstance(module := factory(spec.data.input_shape, len(spec.classes)), nn.Module):
            raise InvalidError(
                f"the custom model {name!r} is {type(module).__name__}, not a Module"
            )
        if next(module.parameters(), None) is None:
            raise InvalidError(f"the custom model {name!r} has no parameters")
        return module

    if spec.model.weights_digest:
        return pretrained.build_from_file(spec, build_module(), sources)
    return pretrained.build_from_factory(spec, build_module)


def _check_given_study(spec: StudySpec) -> None:
    columns = spec.model.probability_columns
    if columns is not None and len(columns) != len(spec.classes):
        raise InvalidError(
            f"model.probability_columns has {len(columns)} columns, {list(columns)}; expected one "
            f"for each of the {len(spec.classes)} classes"
        )
    if spec.data.test:
        raise InvalidError(
            f'data.test = {spec.data.test!r} cannot be used with model.kind = "given", because the '
            "coordinator has no model to apply to it; set data.holdout to evaluate at the sites"
        )


def _count_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def _check_weight_count(weight_count: int) -> None:
    if weight_count > MAX_WEIGHT_COUNT:
        raise LimitError(
            f"the model has {weight_count:,} weights to train; the limit is {MAX_WEIGHT_COUNT:,}"
        )


def _get_hidden_widths(model_spec: ModelSpec) -> tuple[int, ...]:
    return () if model_spec.kind == "linear" else model_spec.hidden


def _build_module(
    model_spec: ModelSpec, input_shape: tuple[int, ...], class_count: int
) -> nn.Module:
    """Build a built-in architecture as a torch module."""
    layers: list[nn.Module] = []
    if model_spec.kind == "cnn":
        layers = _build_convolutions(input_shape[0], model_spec.batch_norm)
        reduction = 2 ** len(_CNN_CHANNEL_COUNTS)  # Each max-pool halves the height and width.
        input_shape = (_CNN_CHANNEL_COUNTS[-1], *(side // reduction for side in input_shape[1:3]))
    widths = math.prod(input_shape), *_get_hidden_widths(model_spec)
    layers.append(nn.Flatten())
    for input_width, output_width in itertools.pairwise(widths):
        normalization = [nn.BatchNorm1d(output_width)] if model_spec.batch_norm else []
        layers += [nn.Linear(input_width, output_width), *normalization, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], class_count))


def _build_convolutions(channel_count: int, batch_norm: bool) -> list[nn.Module]:
    """Build the GPAEC paper's 5 × 5 convolutions, each followed by a 2 × 2 max-pool."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise((channel_count, *_CNN_CHANNEL_COUNTS)):
        normalization = [nn.BatchNorm2d(out_channels)] if batch_norm else []
        convolution = nn.Conv2d(in_channels, out_channels, 5, padding=2)
        layers += [convolution, *normalization, nn.MaxPool2d(2), nn.ReLU()]
    return layers
