"""Time the dashboard's pages over HTTPS, in the last stage of studies of 100 and 1,000 sites."""

import argparse
import json
import ssl
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.coordinators import LocalCoordinator
from tests.support.histories import create_study_in_progress

REQUEST_COUNT = 15
PAGE_PATHS = {
    "summary": "/studies/study",
    "model": "/studies/study/evaluation",
    "sites": "/studies/study/sites",
    "ledger": "/studies/study/grants",
    "choice": "/studies/study/stages/1",
    "report": "/studies/study/report",
    "metrics": "/metrics",
}


def time_request_ms(client, url):
    start = time.perf_counter()
    client.get(url).raise_for_status()
    return 1000 * (time.perf_counter() - start)


def measure_pages(site_count, stage_count):
    """Return the grant count, and each page's median response time in milliseconds."""
    with (
        tempfile.TemporaryDirectory() as state_dir,
        LocalCoordinator(Path(state_dir), dashboard="127.0.0.1:0") as local,
        create_study_in_progress(local, site_count, stage_count=stage_count) as study,
    ):
        ssl_context = ssl.create_default_context(cafile=Path(state_dir, "ca.pem"))
        with httpx.Client(verify=ssl_context, trust_env=False, timeout=60) as client:
            sign_in_url = httpx.URL(local.operator.dashboard().urls[0])
            client.get(sign_in_url)
            figures = {"grants": len(study.ledger.grants)}
            for name, path in PAGE_PATHS.items():
                url = sign_in_url.join(path)
                durations = [time_request_ms(client, url) for _ in range(REQUEST_COUNT)]
                figures[f"{name}_ms"] = round(statistics.median(durations), 1)
            return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2 stages, instead of 10")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    stage_count = 2 if options.quick else 10
    small, large = (measure_pages(site_count, stage_count) for site_count in (100, 1000))
    ratios = {name: round(large[name] / small[name], 1) for name in small}
    if options.json:
        print(json.dumps({"100": small, "1000": large, "ratio": ratios}))
    else:
        print(f"{'sites':12}{100:>10}{1000:>10}{'ratio':>10}")
        for name, ratio in ratios.items():
            print(f"{name.replace('_', ' '):12}{small[name]:10,}{large[name]:10,}{ratio:10}")
