"""Benchmark encoding against a plain, batched transformers loop on the same device.

Both read the same files and must give the same features. Times are wall-clock seconds, the least
of several alternating runs, and exclude loading the model. With --memory, new processes instead
encode two numbers of images with a tiny encoder, and report their peak resident memory.
"""

import argparse
import csv
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))

from loading import make_study, save_images

from fedmend.data import load_dataset
from fedmend.models.device import select_device
from fedmend.models.encoders.loading import pin_encoder
from fedmend.models.encoders.store import EncoderStore
from tests.support.encoders import save_image_encoder

BATCH_SIZE = 32
WORDS = ["the", "heart", "is", "normal", "mild", "left", "lung", "no", "pleural", "effusion"]


def compare_with_loop(name, spec, source, encode_batches, repeats):
    """Return the samples per second of `load_dataset` and of `encode_batches(model)`."""
    model = AutoModel.from_pretrained(EncoderStore().find_directory(spec.data.encoder))
    model.to(select_device())

    @torch.inference_mode()
    def run_loop():
        return torch.cat([features.cpu() for features in encode_batches(model)]).numpy()

    functions = {"fedmend": lambda: load_dataset(spec, source).features, "loop": run_loop}
    seconds, features = {key: [] for key in functions}, {}
    for _ in range(repeats):
        for key, function in functions.items():
            start = time.perf_counter()
            features[key] = function()
            seconds[key].append(time.perf_counter() - start)
    error = np.linalg.norm(features["fedmend"] - features["loop"]) / np.linalg.norm(
        features["loop"]
    )
    assert error < 0.01, error
    rates = {f"{name}_per_second_{key}": len(features[key]) / min(seconds[key]) for key in seconds}
    return rates | {f"{name}_speedup": min(seconds["loop"]) / min(seconds["fedmend"])}


def benchmark_images(directory, image_count, repeats):
    """Encode grey PNGs of 1,024 × 1,024 with DINOv2."""
    encoder = pin_encoder("facebook/dinov2-small")
    processor = AutoImageProcessor.from_pretrained(EncoderStore().find_directory(encoder))
    save_images(directory, image_count, "png", (1_024, 1_024))

    def encode_batches(model):
        paths = sorted(directory.glob("*/*"), key=lambda path: path.name)
        for batch in batched(paths, BATCH_SIZE, strict=False):
            images = [Image.open(path).convert("RGB") for path in batch]
            yield model(**processor(images, return_tensors="pt").to(model.device)).pooler_output

    spec = make_study({"kind": "images", "encoder": encoder})
    return compare_with_loop("images", spec, directory, encode_batches, repeats)


def benchmark_texts(path, text_count, repeats):
    """Encode distinct texts with MiniLM. Lengths are log-normal, with a median of 50 words."""
    encoder = pin_encoder("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = AutoTokenizer.from_pretrained(EncoderStore().find_directory(encoder))
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(50), 0.5, text_count).clip(8, 170).astype(int)
    rows = (f"{' '.join(rng.choice(WORDS, length))},no\n" for length in lengths)
    path.write_text("text,label\n" + "".join(rows))

    def encode_batches(model):
        with path.open() as file:
            for batch in batched(csv.DictReader(file), BATCH_SIZE, strict=False):
                inputs = tokenizer(
                    [row["text"] for row in batch], padding=True, return_tensors="pt"
                )
                states = model(**inputs.to(model.device)).last_hidden_state
                sums = (states * inputs.attention_mask[..., None]).sum(1)
                yield torch.nn.functional.normalize(sums)

    spec = make_study({"kind": "table", "text": "text", "encoder": encoder})
    return compare_with_loop("texts", spec, path, encode_batches, repeats)


def measure_peak_megabytes(encoder, directory):
    """Encode the images in `directory`, and return this process's peak resident memory."""
    load_dataset(make_study({"kind": "images", "encoder": encoder}), directory)
    # getrusage would report the parent's peak, which a new process inherits.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1_024 / 1e6


def benchmark_memory(directory, image_counts):
    """Return the peak memory for each of `image_counts` RGB images of 128 × 128."""
    encoder, results = save_image_encoder(directory / "encoder"), {}
    for count in image_counts:
        save_images(directory / str(count), count, "png", (128, 128, 3))
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            future = executor.submit(measure_peak_megabytes, encoder, directory / str(count))
            results[f"peak_megabytes_for_{count}_images"] = future.result()
    return results


def run_benchmarks(directory, options):
    """Run the benchmarks that the command line `options` select."""
    if options.memory:
        return benchmark_memory(directory, (500, 5_000))
    return {
        **benchmark_images(directory / "images", options.images, options.repeats),
        **benchmark_texts(directory / "texts.csv", 8 * options.images, options.repeats),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--images", type=int, default=64, help="there are 8 times as many texts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        results = run_benchmarks(Path(temporary_directory), arguments)
    lines = (f"{name.replace('_', ' '):36}{value:,.4g}" for name, value in results.items())
    print(json.dumps(results) if arguments.json else "\n".join(lines))
