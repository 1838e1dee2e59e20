"""Benchmark the data readers against baseline scripts that do no validation.

Times are CPU seconds. With --memory, one process instead loads 100,000 images, which decode to
4.9 GB in a temporary directory, and executes every task of a stage on them.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from fedmend.data import load_dataset
from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.models.architectures import build_network
from fedmend.models.export import ExportedModel
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.ledger import Ledger
from fedmend.study.spec import StudySpec
from fedmend_workbench.commands.predict import predict
from tests.support.modules import build_reference_module

CLASSES = ["no", "yes"]
WARDS = ["north", "south", "east", "west"]
NUMERIC_COLUMNS = [f"x{index}" for index in range(20)]


def make_study(data, **overrides):
    """Return a two-class study whose `[data]` table is `data`."""
    settings = {"classes": CLASSES, "data": data, "budget": {"stages": 0}}
    return StudySpec.from_dict(settings | overrides, "benchmark")


TABLE_SPEC = make_study(
    {
        "kind": "table",
        "id": "id",
        "features": [*NUMERIC_COLUMNS, "ward"],
        "categories": {"ward": WARDS},
    }
)


def measure_cpu_time(function, repeats=3):
    """Return the minimum CPU seconds of `repeats` calls of `function`, and its last result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def make_frame(row_count):
    """Return a table with ten integer and ten float columns. 5% of the floats are missing."""
    rng = np.random.default_rng(0)
    measured = np.where(
        rng.random((10, row_count)) < 0.05, np.nan, rng.normal(50, 20, (10, row_count))
    )
    columns = [*rng.integers(200, size=(10, row_count)), *measured.round(2)]
    return pd.DataFrame(
        {
            "id": [f"P{row_index:07}" for row_index in range(row_count)],
            **dict(zip(NUMERIC_COLUMNS, columns, strict=True)),
            "ward": rng.choice(WARDS, row_count),
            "label": rng.choice(CLASSES, row_count),
        }
    )


def convert_frame(frame):
    """Return the ids, features and labels of `frame`, without validation."""
    wards = np.eye(len(WARDS), dtype=np.float32)[pd.Categorical(frame["ward"], WARDS).codes]
    features = np.hstack([frame[NUMERIC_COLUMNS].to_numpy(np.float32), wards])
    return frame["id"].tolist(), features, pd.Categorical(frame["label"], CLASSES).codes


def benchmark_table(path, read_frame, repeats=3):
    """Return the CPU seconds to load `path`, and their ratio to those of `read_frame`."""
    seconds, dataset = measure_cpu_time(lambda: load_dataset(TABLE_SPEC, path), repeats)
    baseline_seconds, (_, features, _) = measure_cpu_time(
        lambda: convert_frame(read_frame(path)), repeats
    )
    np.testing.assert_allclose(dataset.features, features, rtol=1e-6)
    return seconds, seconds / baseline_seconds


def benchmark_tables(directory, row_count):
    """Write a table of `row_count` rows to `directory` in each format, and time loading it."""

    def read_with_arrow(path):
        return pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False)).to_pandas()

    def read_decimal_commas(path):
        return pd.read_csv(path, sep=";", decimal=",")

    frame = make_frame(row_count)
    frame.to_csv(directory / "table.csv", index=False)
    frame.to_csv(directory / "decimal_commas.csv", index=False, sep=";", decimal=",")
    frame.to_parquet(directory / "table.parquet")
    frame[: row_count // 20].to_excel(directory / "table.xlsx", index=False)
    header, _, body = (directory / "table.csv").read_text().partition("\n")
    copies = (body.replace("P", f"P{copy}") for copy in range(10))
    (directory / "large.csv").write_text(f"{header}\n{''.join(copies)}")
    seconds, ratio = benchmark_table(directory / "table.csv", pd.read_csv)
    large_seconds, large_ratio = benchmark_table(directory / "large.csv", pd.read_csv, 1)
    return {
        "csv_seconds": seconds,
        "csv_times_pandas": ratio,
        "csv_times_pyarrow": benchmark_table(directory / "table.csv", read_with_arrow)[1],
        "large_csv_times_pandas": large_ratio,
        "large_csv_times_the_time": large_seconds / seconds,
        "decimal_commas_times_pandas": benchmark_table(
            directory / "decimal_commas.csv", read_decimal_commas
        )[1],
        "parquet_times_pandas": benchmark_table(directory / "table.parquet", pd.read_parquet)[1],
        "xlsx_times_pandas": benchmark_table(directory / "table.xlsx", pd.read_excel, 3)[1],
    }


def benchmark_predict(directory):
    """Time `fedmend predict` on the CSV file that `benchmark_tables` wrote to `directory`."""
    network, (input_count,) = build_network(TABLE_SPEC, {}), TABLE_SPEC.data.input_shape
    scaling = {
        "centre": np.zeros(input_count, np.float32),
        "spread": np.full(input_count, 50, np.float32),
    }
    model = ExportedModel(TABLE_SPEC, network.initialize_model(0) | scaling, network)
    (directory / "model").write_bytes(model.to_bytes())
    module = build_reference_module(network)
    module.load_state_dict(network.weights.unpack_tensors(torch.tensor(model.arrays["weights"])))

    @torch.no_grad()
    def run_baseline():
        ids, features, _ = convert_frame(pd.read_csv(directory / "table.csv"))
        probabilities = module(torch.from_numpy(np.nan_to_num(features / 50))).softmax(1).numpy()
        frame = pd.DataFrame({"id": ids, "prediction": np.take(CLASSES, probabilities.argmax(1))})
        frame[CLASSES] = probabilities
        frame.to_csv(directory / "baseline.csv", index=False, float_format="%.6f")

    with redirect_stdout(None):
        seconds, _ = measure_cpu_time(
            lambda: predict(directory / "model", directory / "table.csv", directory / "out.csv")
        )
    ratio = seconds / measure_cpu_time(run_baseline)[0]
    actual, expected = (
        pd.read_csv(directory / name).iloc[:, -1] for name in ("out.csv", "baseline.csv")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    return {"predict_times_pandas": ratio}


def save_images(directory, image_count, suffix, shape):
    """Write `image_count` distinct images of `shape`: smooth patterns with added noise."""
    rng = np.random.default_rng(0)
    for name in CLASSES:
        (directory / name).mkdir(parents=True)
    for index in range(image_count):
        coarse = Image.fromarray(rng.integers(240, size=(8, 8, *shape[2:]), dtype=np.uint8))
        pixels = coarse.resize(shape[1::-1], Image.Resampling.BILINEAR)
        noise = rng.integers(16, size=shape, dtype=np.uint8)
        path = directory / CLASSES[index % 2] / f"{index:06}.{suffix}"
        Image.fromarray(pixels + noise).save(path, compress_level=1)


def benchmark_images(directory, image_count, suffix, file_shape, shape):
    """Time loading images of `file_shape` (height, width[, channels]), resized to `shape`."""

    def run_baseline():
        mode, arrays = "L" if shape[0] == 1 else "RGB", []
        for path in sorted(directory.glob("*/*"), key=lambda path: path.name):
            image = Image.open(path).convert(mode).resize(shape[1:], Image.Resampling.BILINEAR)
            arrays.append(np.atleast_3d(image).transpose(2, 0, 1) / np.float32(255))
        return np.stack(arrays)

    save_images(directory, image_count, suffix, file_shape)
    spec = make_study({"kind": "images", "shape": shape})
    cache_directory = directory.with_suffix(".cache")
    seconds, dataset = measure_cpu_time(lambda: load_dataset(spec, directory), 2)
    baseline_seconds, features = measure_cpu_time(run_baseline, 2)
    assert np.abs(dataset.features - features).mean() < 0.01
    load_dataset(spec, directory, cache_directory=cache_directory)
    cached_seconds, _ = measure_cpu_time(
        lambda: load_dataset(spec, directory, cache_directory=cache_directory)
    )
    return {
        f"{directory.name}_times_pillow": seconds / baseline_seconds,
        f"{directory.name}_cached_times_pillow": cached_seconds / baseline_seconds,
    }


def benchmark_speed(directory, scale):
    """Run every timing benchmark in `directory`, with sizes proportional to `scale`."""
    return {
        **benchmark_tables(directory, 10_000 * scale),
        **benchmark_predict(directory),
        **benchmark_images(directory / "small_png", 500 * scale, "png", (32, 32, 3), (3, 32, 32)),
        **benchmark_images(
            directory / "photo", 10 * scale, "jpg", (2_048, 1_536, 3), (3, 224, 224)
        ),
        **benchmark_images(
            directory / "grey_png", 10 * scale, "png", (1_024, 1_024), (1, 224, 224)
        ),
    }


def run_stage(directory):
    """Load the images in `directory`, run one stage, and return the times and peak memory."""
    spec = make_study(
        {"kind": "images", "shape": [3, 64, 64]},
        selector="gpaec",
        privacy={"epsilon": float("inf")},
        model={"hidden": [32]},
        budget={"stages": 1, "reviews_per_stage": 100},
    )
    seconds, dataset = measure_cpu_time(
        lambda: load_dataset(spec, directory / "images", cache_directory=directory / "cache"), 1
    )
    row_count = len(dataset)
    # A study needs two sites, so this process acts as both, each with half of the images.
    site_data = SiteData(
        sites=("first", "second"),
        total_row_counts=np.full(2, row_count // 2),
        features=dataset.features,
        labels=dataset.labels,
        reviewed=np.zeros(row_count, bool),
        held_out=np.arange(row_count) % 5 == 0,
        capacity=np.full(2, UNLIMITED),
    )
    engine, seconds_by_phase = Engine(StudyComponents.from_spec(spec), 0), {}
    state = engine.initialize_state()
    while plan := engine.plan_step(state, site_data.sites):
        start = time.process_time()
        replies = list(execute_task(engine.components, site_data, plan.task, plan.sites))
        key = f"{state.phase}_seconds"
        seconds_by_phase[key] = seconds_by_phase.get(key, 0) + time.process_time() - start
        state = engine.apply_replies(state, replies, Ledger(spec.budget.total)).state
    return {
        "images": row_count,
        "decoded_gigabytes": dataset.features.nbytes / 1e9,
        "peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1_024 / 1e9,
        "load_seconds": seconds,
        **seconds_by_phase,
    }


def benchmark_memory(directory, scale):
    """Write 10,000 × `scale` images to `directory`, and call `run_stage` in a new process."""
    save_images(directory / "images", 10_000 * scale, "png", (16, 16, 3))
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(run_stage, directory).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--quick", action="store_true", help="a tenth of every size")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = benchmark_memory if options.memory else benchmark_speed
        results = benchmark(Path(temporary_directory), 1 if options.quick else 10)
    lines = (f"{name.replace('_', ' '):32}{value:,.6g}" for name, value in results.items())
    print(json.dumps(results) if options.json else "\n".join(lines))
