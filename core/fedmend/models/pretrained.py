"""Construction of a network from pretrained weights: a file's, an encoder's or a custom model's."""

from collections.abc import Callable, Collection, Mapping

from torch import nn

from fedmend.errors import InvalidError
from fedmend.models.encoders.loading import load_encoder
from fedmend.models.encoders.store import EncoderStore
from fedmend.models.fine_tuning import FineTunedNetwork, get_layer_name, select_trainable_layers
from fedmend.models.module_network import ModuleNetwork
from fedmend.models.network import Network
from fedmend.models.weight_files import load_weights_file
from fedmend.study.model_spec import RANDOM_WEIGHTS
from fedmend.study.spec import StudySpec
from fedmend.user_code import ModelSource
lazy from fedmend.models import encoder_network

EXACT_OFFSET_RATIO = 0.01
"""The `initial_offset_ratio` without noise, where a site answers at the same weights only once."""


def build_from_file(
    spec: StudySpec, module: nn.Module, sources: Mapping[str, ModelSource]
) -> Network:
    """Return the network for `module` with the weights that `spec.model.weights` names."""
    new_names, scaling = load_weights_file(module, spec, sources)
    _check_new_weights_trainable(spec, module, new_names)
    network = _build_fine_tuned_network(spec, module, new_names)
    if spec.model.standardize is None:
        network.set_scaling(scaling, spec.data.input_shape)
    return network


def build_from_factory(spec: StudySpec, build_module: Callable[[], nn.Module]) -> Network:
    """Return the network for a custom model. What two builds have in common is pretrained."""
    module, rebuilt = build_module(), dict(build_module().named_parameters())
    parameters = dict(module.named_parameters())
    random_names = [name for name, tensor in parameters.items() if not tensor.equal(rebuilt[name])]
    _check_new_weights_trainable(spec, module, random_names)
    new_layers = {*map(get_layer_name, random_names)}
    new_names = [
        name
        for name, tensor in parameters.items()
        if tensor.requires_grad and get_layer_name(name) in new_layers
    ]
    # A trainable vector or constant matrix, such as a normalization layer's, is an initial value.
    is_pretrained = any(
        not tensor.requires_grad or (tensor.ndim > 1 and tensor.min() < tensor.max())
        for name, tensor in parameters.items()
        if name not in new_names
    )
    if is_pretrained and spec.model.weights != RANDOM_WEIGHTS:
        return _build_fine_tuned_network(spec, module, new_names)
    return ModuleNetwork(module, spec.data.input_shape, len(spec.classes))


def build_from_encoder(spec: StudySpec, store: EncoderStore) -> Network:
    """Return the network for `spec.model.encoder` with a new head."""
    model_spec, shape, class_count = spec.model, spec.data.input_shape, len(spec.classes)
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InvalidError(
            "model.encoder needs data.shape = [1 or 3, height, width] and no frozen encoder, "
            f"but samples have shape {list(shape)}"
        )
    module = encoder_network.build_classifier(
        load_encoder(model_spec.encoder, store),
        shape,
        spec.label_task,
        1 if model_spec.train_blocks is None else model_spec.train_blocks,
        normalizes_pixels=not model_spec.standardize,
    )
    _apply_zero_learning_rate(spec, module, ("head.weight", "head.bias"))
    network = encoder_network.EncoderNetwork(module, shape, class_count)
    if not model_spec.standardize:
        network.set_scaling(None, shape)
    return _set_initial_offsets(spec, network)


def _build_fine_tuned_network(
    spec: StudySpec, module: nn.Module, new_names: Collection[str]
) -> Network:
    if spec.model.train is not None:
        select_trainable_layers(module, spec.model.train, new_names)
    _apply_zero_learning_rate(spec, module, new_names)
    network = FineTunedNetwork(module, spec.data.input_shape, len(spec.classes), new_names)
    return _set_initial_offsets(spec, network)


def _check_new_weights_trainable(
    spec: StudySpec, module: nn.Module, new_names: Collection[str]
) -> None:
    """Frozen weights are neither sent nor exported, so every machine must build identical ones."""
    for name in new_names:
        if not module.get_parameter(name).requires_grad:
            raise InvalidError(
                f"the custom model {spec.model.name!r} gets new values for its frozen {name!r} "
                "each time it is built; load them from a file, or let them be trained"
            )


def _apply_zero_learning_rate(
    spec: StudySpec, module: nn.Module, new_names: Collection[str]
) -> None:
    """Freeze `module` if no step could change it, so that sites send no gradients in vain."""
    if spec.options.get("learning_rate") == 0:
        module.requires_grad_(False)
        for name in new_names:
            module.get_parameter(name).zero_()


def _set_initial_offsets(spec: StudySpec, network: FineTunedNetwork) -> Network:
    network.initial_offset_ratio = 0 if spec.privacy.adds_noise else EXACT_OFFSET_RATIO
    return network
