"""Tiny encoders with random weights, saved as Hugging Face directories."""

import string

import torch

from fedmend.models.encoders.loading import pin_encoder

WIDTH = 16
MAX_TOKENS = 32
_LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_random_model(directory, model_class, config, seed=0):
    """Write a `model_class` whose weights `seed` determines."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model_class(config).save_pretrained(directory)


def pin_table(directory, **options):
    """Return the `[data.encoder]` table of `directory`."""
    return pin_encoder(str(directory), **options).model_dump(exclude_none=True)


def save_image_encoder(directory, seed=0):
    """Write a DINOv2 for images of 16 × 16, and return its table."""
    from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

    config = Dinov2Config(**_LAYERS, image_size=16, patch_size=4, initializer_range=0.2)
    save_random_model(directory, Dinov2Model, config, seed)
    BitImageProcessorPil(size={"shortest_edge": 18}, crop_size=16).save_pretrained(directory)
    return pin_table(directory)


def save_text_encoder(directory, seed=0):
    """Write a BERT that reads `MAX_TOKENS` letters at a time, and return its table."""
    from transformers import BertConfig, BertModel, BertTokenizer

    characters = string.ascii_lowercase + string.digits + ".,"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokens += [f"##{character}" for character in characters]
    config = BertConfig(
        **_LAYERS, intermediate_size=32, vocab_size=len(tokens), max_position_embeddings=MAX_TOKENS
    )
    save_random_model(directory, BertModel, config, seed)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    BertTokenizer(vocabulary, model_max_length=MAX_TOKENS).save_pretrained(directory)
    return pin_table(directory)
