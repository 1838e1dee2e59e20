"""Offline sites with a grant on images, or on several labels."""

import numpy as np
from PIL import Image

from fedmend.study.spec import StudySpec
from tests.support.site_fixtures import OfflineSite, make_review_study, write_rows

FINDINGS = ("Effusion", "Edema", "Nodule")


def create_image_site(directory, image_count=2):
    """Return a site whose grant covers every image in scans/no, named healthy-1.png and so on."""
    (directory / "scans" / "no").mkdir(parents=True)
    for number in range(1, image_count + 1):
        pixels = (np.add.outer(np.arange(200), np.arange(300)) * number // 4).astype(np.uint8)
        Image.fromarray(pixels).save(directory / "scans" / "no" / f"healthy-{number}.png")
    spec = make_review_study(data={"kind": "images", "shape": [1, 8, 8]})
    site = OfflineSite(directory, spec, data_path=directory / "scans")
    site.offer_grant(image_count)
    return site


def create_multilabel_site(directory, findings=FINDINGS, report="Clear lungs.", **data_settings):
    """Return a site with a grant on ids 1 to 4. All have the labels 1, 0, ..., unknown."""
    data = {"kind": "table", "id": "patient", "features": ["age"]} | data_settings
    settings = {"name": "heart", "task": "multilabel", "classes": findings, "data": data}
    settings |= {"budget": {"stages": 1, "reviews_per_stage": 4}, "privacy": {"epsilon": np.inf}}
    labels = dict.fromkeys(findings, 0) | {findings[0]: 1, findings[-1]: ""}
    rows = [{"patient": n, "age": 50 + n, "report": report} | labels for n in range(1, 5)]
    data_path = write_rows(directory / "reports.csv", rows)
    site = OfflineSite(directory, StudySpec.from_dict(settings, "heart"), data_path=data_path)
    site.offer_grant(4)
    return site
