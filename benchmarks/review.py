"""Time the review page's next case in Chromium, and worklist export and import at two sizes.

The page is timed by the wall clock, from the key press to the frame that shows the next case.
That includes saving the answer to disk. Worklists are timed in CPU seconds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
from PIL import Image

from fedmend.study.ledger import Grant
from fedmend.study.spec import StudySpec
from fedmend_agent.grants import answers, exports, imports, offers, worklists
from fedmend_agent.grants.case_views import CaseRenderer
from fedmend_agent.site_directory import SiteDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.browsers import launch_browser, open_page

FEATURE_NAMES = [f"measure_{number}" for number in range(10)]
TABLE_SETTINGS = {"kind": "table", "id": "patient", "features": FEATURE_NAMES}
IMAGE_SETTINGS = {"kind": "images", "shape": [1, 8, 8]}
FULL_SIZE_PIXELS = 1_024
"""The width and height of the images that the page displays."""
READING_SECONDS = 0.25
"""The simulated reading time between key presses, in which the page prefetches."""

TIME_KEY_PRESS_SCRIPT = """return new Promise((resolve) => {
  const start = performance.now();
  const observer = new MutationObserver(() => {
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
  });
  observer.observe(document.getElementById("view"), { childList: true });
  dispatchEvent(new KeyboardEvent("keydown", { key: "2" }));
})"""


def write_table(directory, row_count):
    """Write a CSV file of `row_count` random rows in `directory`, and return its path."""
    values = np.random.default_rng(0).normal(100, 20, (row_count, len(FEATURE_NAMES))).round(1)
    table = pd.DataFrame(values, columns=FEATURE_NAMES).assign(label="no")
    sample_ids = [f"{row_index:07}" for row_index in range(row_count)]
    table.set_axis(sample_ids).to_csv(directory / "data.csv", index_label="patient")
    return directory / "data.csv"


def write_images(directory, image_count, full_size_count):
    """Write `image_count` noisy images below `directory`, and return the data path.

    Only the last `full_size_count` are full size, because the page never displays the others.
    """
    rng = np.random.default_rng(0)
    class_directory = directory / "scans" / "no"
    class_directory.mkdir(parents=True)
    for index in range(image_count):
        size = FULL_SIZE_PIXELS if index >= image_count - full_size_count else 8
        pixels = np.linspace(0, 200, size) + rng.integers(0, 16, (size, size))
        Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index:07}.jpg")
    return class_directory.parent


def create_site_with_grant(data_path, data_settings):
    """Return (site directory, grant name, dataset) of a new site with one grant on every row."""
    budget = {"stages": 1, "reviews_per_stage": 1}
    settings = {"classes": ["no", "yes"], "data": data_settings, "budget": budget}
    spec = StudySpec.from_dict(settings | {"privacy": {"epsilon": float("inf")}}, "study")
    site_directory = SiteDirectory(Path(tempfile.mkdtemp(dir=data_path.parent)))
    site_directory.create(data_path)
    dataset = site_directory.load_dataset(spec)
    row_indices = np.arange(len(dataset))
    memory = {"row.priority": -row_indices, "row.lot": row_indices, "row.guess": 0 * row_indices}
    no_rows = np.zeros(len(dataset), bool)
    grant = Grant(1, "site", len(dataset), 0, "benchmark")
    with site_directory.open_store() as store:
        grant_name = offers.create_worklist(
            store, "study", spec, grant, dataset, held_out=no_rows, excluded=no_rows, memory=memory
        )
    return site_directory, grant_name, dataset


def measure_next_case(page, data_path, data_settings, key_press_count):
    """Time the last `key_press_count` cases of a grant, when the store holds the most answers."""
    site_directory, grant_name, dataset = create_site_with_grant(data_path, data_settings)
    with site_directory.open_store() as store:
        case_numbers = range(1, len(dataset) - key_press_count)
        earlier_answers = [answers.ReviewAnswer(number, "a", "no") for number in case_numbers]
        answers.record_answers(store, grant_name, earlier_answers)
    program = [sys.executable, "-c", "from fedmend_agent.cli import main; main()"]
    arguments = ["review", "--no-browser", "--reader", "a", "--home", site_directory.path]
    with subprocess.Popen([*program, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            page.open_url(server.stdout.readline().split()[-1])
            page.wait_for_element("#work")
            latencies_ms = []
            for _ in range(key_press_count):
                time.sleep(READING_SECONDS)
                latencies_ms.append(page.run_script(TIME_KEY_PRESS_SCRIPT))
        finally:
            server.terminate()
    return {"median_ms": np.median(latencies_ms), "p95_ms": np.percentile(latencies_ms, 95)}


def fill_in_answers(worklist_path):
    """Answer "yes" to every case in the file at `worklist_path`."""
    if worklist_path.suffix == ".json":
        result = [{"from_name": "choice", "value": {"choices": ["yes"]}}]
        tasks = json.loads(worklist_path.read_text())
        annotated_tasks = [task | {"annotations": [{"result": result}]} for task in tasks]
        worklist_path.write_text(json.dumps(annotated_tasks))
    elif worklist_path.suffix == ".csv":
        table = pd.read_csv(worklist_path, dtype=str)
        table.assign(answer="yes").to_csv(worklist_path, index=False)
    else:
        workbook = openpyxl.load_workbook(worklist_path)
        for cell in workbook.active["C"][1:]:
            cell.value = "yes"
        workbook.save(worklist_path)


def measure_round_trip(data_path, suffix):
    """Return the CPU seconds to export and to import a worklist file of type `suffix`."""
    site_directory, grant_name, dataset = create_site_with_grant(data_path, TABLE_SETTINGS)
    worklist_path = site_directory.path / f"worklist.{suffix}"
    with site_directory.open_store() as store:
        with store.read() as session:
            grant = worklists.get_grant(session, grant_name)
        renderer = CaseRenderer(site_directory, store, grant)
        start = time.process_time()
        exports.export_worklist(store, grant, renderer, worklist_path)
        export_seconds = time.process_time() - start
        fill_in_answers(worklist_path)
        start = time.process_time()
        result = imports.import_answers(store, worklist_path, "a")
        import_seconds = time.process_time() - start
    assert result.relabelled == len(dataset)
    return {"export": export_seconds, "import": import_seconds}


def run_benchmarks(directory, case_count, key_press_count):
    """Return every figure for grants of `case_count` cases, with data written in `directory`."""
    figures = {"cases": case_count}
    with launch_browser("chromium") as driver, open_page(driver) as page:
        sources = {
            "records": (write_table(directory, case_count), TABLE_SETTINGS),
            "images": (write_images(directory, case_count, key_press_count + 1), IMAGE_SETTINGS),
        }
        for kind, (data_path, data_settings) in sources.items():
            latencies = measure_next_case(page, data_path, data_settings, key_press_count)
            figures |= {f"{kind}_{name}": value for name, value in latencies.items()}
    for suffix in ("csv", "xlsx", "json"):
        _, small, large = (
            measure_round_trip(write_table(directory, row_count), suffix)
            for row_count in (10, case_count // 10, case_count)  # The first is a warm-up.
        )
        for operation, seconds in small.items():
            figures[f"{suffix}_{operation}_seconds"] = seconds
            figures[f"{suffix}_{operation}_tenfold_ratio"] = large[operation] / seconds
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the cases")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    case_count, key_press_count = (1_000, 10) if options.quick else (10_000, 50)
    with tempfile.TemporaryDirectory() as directory:
        figures = run_benchmarks(Path(directory), case_count, key_press_count)
    lines = (f"{name.replace('_', ' '):28}{value:,.4g}" for name, value in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))
