"""A text encoder: a language model with its own tokenizer and pooling."""

import json
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedmend.arrays import Floats
from fedmend.errors import InvalidError
from fedmend.models.device import select_device
from fedmend.models.encoders.pretrained import load_component, load_module

_MAX_WINDOW_TOKENS = 2_048
_TOKENS_PER_BATCH = {"cpu": 1_024, "cuda": 16_384}
"""Bounds the memory of a forward pass. On a CPU, small batches stay in the processor's cache."""
_PROBE_TEXT = "Mild CARDIOMEGALY; no effusion.\nA 4.5-mm nodule in the left lobe (Größe unchanged)."

# Each maps (windows, tokens, width) states and a (windows, tokens, 1) mask to (windows, width).
_POOLING_BY_MODE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(~mask, -math.inf).amax(1),
    "lasttoken": lambda states, mask: states[range(len(states)), mask.sum((1, 2)) - 1],
}


class TextEncoder:
    """The model in `directory`, pooled as its sentence-transformers files say or else by the mean.

    A text longer than the model's limit is divided into windows of equal length, whose features are
    averaged. Every result has norm 1.
    """

    def __init__(self, directory: Path) -> None:
        module, self._device = load_module(directory), select_device()
        module = module.get_encoder() if module.config.is_encoder_decoder else module
        self.module = getattr(module, "text_model", module).to(self._device)
        self._tokenizer = load_component("AutoTokenizer", directory)
        self._pool = _POOLING_BY_MODE[_read_pooling_mode(directory)]
        settings = _read_json(directory, "sentence_bert_config.json")
        self._lowercases = bool(settings.get("do_lower_case"))
        sample = self._tokenizer("a", return_special_tokens_mask=True)
        is_special = sample["special_tokens_mask"]
        self._prefix = sample["input_ids"][: is_special.index(0)]
        self._suffix = sample["input_ids"][len(is_special) - is_special[::-1].index(0) :]
        # RoBERTa's positions start at 2, so a tokenizer that states no limit needs that margin.
        position_count = getattr(self.module.config, "max_position_embeddings", math.inf)
        limit = settings.get("max_seq_length") or self._tokenizer.model_max_length
        limit = min(limit if limit <= position_count else position_count - 2, _MAX_WINDOW_TOKENS)
        self._window_length = limit - len(self._prefix) - len(self._suffix)

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> Floats:
        """Return the (texts, width) features of one or more `texts`."""
        windows = self._split_into_windows(texts)
        # Sorted by length, a batch needs almost no padding.
        windows.sort(key=lambda window: len(window[1]), reverse=True)
        pooled, start = [], 0
        while start < len(windows):
            batch_size = max(1, _TOKENS_PER_BATCH[self._device.type] // len(windows[start][1]))
            batch = windows[start : start + batch_size]
            pooled.append(self._encode_windows([token_ids for _, token_ids in batch]))
            start += batch_size
        features = torch.cat(pooled).cpu()
        sums = torch.zeros(len(texts), features.shape[1])
        sums.index_add_(0, torch.tensor([text_index for text_index, _ in windows]), features)
        return torch.nn.functional.normalize(sums).numpy()

    def encode_probe(self) -> Floats:
        """Return the features of a fixed text, which has capitals, digits and accents."""
        return np.ravel(self.encode([_PROBE_TEXT]))

    def _split_into_windows(self, texts: Sequence[str]) -> list[tuple[int, list[int]]]:
        """Return the text index and the token ids, special ones included, of every window."""
        texts = [text.lower() if self._lowercases else text for text in texts]
        encoding = self._tokenizer(
            texts,
            add_special_tokens=False,
            truncation=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        windows = []
        for text_index, token_ids in enumerate(encoding["input_ids"]):
            count = math.ceil(len(token_ids) / self._window_length) or 1
            for start, stop in pairwise(
                len(token_ids) * part // count for part in range(count + 1)
            ):
                windows.append((text_index, self._prefix + token_ids[start:stop] + self._suffix))
        return windows

    def _encode_windows(self, windows: list[list[int]]) -> Tensor:
        """Return the (windows, width) features of `windows`, the first of which is the longest."""
        lengths = torch.tensor([len(window) for window in windows])
        mask = torch.arange(len(windows[0])) < lengths[:, None]
        token_ids = torch.full(mask.shape, self._tokenizer.pad_token_id or 0)
        token_ids[mask] = torch.from_numpy(np.concatenate(windows))
        token_ids, mask = token_ids.to(self._device), mask.to(self._device)
        output = self.module(input_ids=token_ids, attention_mask=mask.long())
        return self._pool(output.last_hidden_state, mask[..., None]).clone()


def _read_json(directory: Path, pattern: str) -> dict[str, Any]:
    """Return the first JSON file in `directory` that matches `pattern`; empty if none does."""
    paths = sorted(directory.glob(pattern))
    return json.loads(paths[0].read_bytes()) if paths else {}


def _read_pooling_mode(directory: Path) -> str:
    settings = _read_json(directory, "*Pooling/config.json")
    flags = [key for key in settings if key.startswith("pooling_mode_") and settings[key]]
    modes = [key.split("_", 2)[2].removesuffix("_tokens").removesuffix("_token") for key in flags]
    mode = str(settings.get("pooling_mode") or "+".join(modes) or "mean")
    if mode not in _POOLING_BY_MODE:
        raise InvalidError(
            f"{directory} pools tokens by {mode!r}; expected one of {', '.join(_POOLING_BY_MODE)}"
        )
    return mode
