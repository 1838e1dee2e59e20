"""Images and text that pass through `data.encoder`."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fedmend import progress
from fedmend.data import DataError, SiteMapping, inspect_source, limits, load_dataset, texts
from fedmend.data.sheets import write_sheet
from fedmend.models.encoders import loading
from fedmend.models.encoders.text import TextEncoder
from tests.support.encoders import WIDTH, save_image_encoder, save_text_encoder
from tests.support.samples import make_data_study, make_noise, save_dicom, save_image

HEADER = ["id", "age", "report", "label"]
ROWS = [
    ["a", "61", 'Findings:\n- "small" nodule, 4 mm; café\n\n' + "Clear lungs. " * 9 + "End", "cat"],
    ["b", "?", "No change.", "dog"],
    ["c", "40", "", "dog"],
    ["d", "35", "No change.", "cat"],
]


@pytest.fixture(scope="module")
def text_encoder(tmp_path_factory):
    return save_text_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def spec(text_encoder):
    return make_data_study(kind="table", id="id", text="report", encoder=text_encoder)


@pytest.fixture
def mixed_spec(spec):
    return make_data_study(**spec.data.model_dump() | {"features": ["age"]})


def save_rows(path, rows=ROWS, header=HEADER):
    write_sheet(path, header, rows)
    return path


def test_text_alone_is_encoded_and_shown_whole(spec, tmp_path):
    path = save_rows(tmp_path / "reports.csv")
    dataset, report = load_dataset(spec, path), inspect_source(spec, path)
    expected = loading.load_encoder(spec.data.encoder).encode([ROWS[0][2], *["No change."] * 2])
    assert_allclose(dataset.features, expected, atol=1e-6)
    assert (dataset.ids, dataset.render_row(0)) == (["a", "b", "d"], {"report": ROWS[0][2]})
    assert report.digest == dataset.digest
    assert report.notes == ["rows with no text left out: 1, the first at row 4"]
    assert load_dataset(spec, path, labelled=False).ids == ["a", "b", "c", "d"]


def test_text_follows_features_and_blank_text_is_missing(mixed_spec, tmp_path):
    dataset = load_dataset(mixed_spec, save_rows(tmp_path / "reports.csv"))
    assert dataset.features.shape == (4, 1 + WIDTH)
    assert_array_equal(dataset.features[:, 0], [61, np.nan, 40, 35])
    norms = np.linalg.norm(dataset.features[:, mixed_spec.data.text_slice], axis=1)
    assert_allclose(norms, [1, 1, np.nan, 1], atol=1e-5)
    assert dataset.render_row(3) == {"report": "No change.", "age": "35"}
    assert len(set(map(dataset.compute_row_digest, range(4)))) == 4


def test_every_format_gives_same_digest(mixed_spec, tmp_path):
    expected = inspect_source(mixed_spec, save_rows(tmp_path / "a.csv")).digest
    rows = [[cell.replace("\n", "\r\n").replace("é", "e\u0301") for cell in row] for row in ROWS]
    table = pa.table(dict(zip(HEADER, zip(*rows, strict=True), strict=True)))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for path in tmp_path / "a.parquet", save_rows(tmp_path / "a.xlsx"):
        assert inspect_source(mixed_spec, path).digest == expected
    path = save_rows(tmp_path / "a.tsv", rows, ["id", "age", "Befund", "label"])
    mapping = SiteMapping(columns={"report": "Befund"})
    assert inspect_source(mixed_spec, path, mapping=mapping).digest == expected


def test_equal_texts_may_form_a_group(spec, tmp_path):
    spec = make_data_study(**spec.data.model_dump() | {"group": "report"})
    assert inspect_source(spec, save_rows(tmp_path / "a.csv")).patients == 2


def test_text_above_limit_is_reported(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_CHARACTERS", 100)
    with pytest.raises(DataError, match=r"row 2, column 'report': .* limit of 100 characters"):
        load_dataset(spec, save_rows(tmp_path / "a.csv"))


def test_interrupted_encoding_resumes_and_reports_progress(spec, tmp_path, monkeypatch, capsys):
    path, encoded_texts, encode = save_rows(tmp_path / "a.csv"), [], TextEncoder.encode
    expected = np.array(load_dataset(spec, path).features)

    def encode_or_interrupt(encoder, batch):
        encoded_texts.extend(batch)
        if len(encoded_texts) == 2:
            raise KeyboardInterrupt
        return encode(encoder, batch)

    monkeypatch.setattr(TextEncoder, "encode", encode_or_interrupt)
    monkeypatch.setattr(texts, "_MAX_BATCH_SIZE", 1)
    with pytest.raises(KeyboardInterrupt):
        load_dataset(spec, path, cache_directory=tmp_path / "cache")
    monkeypatch.setattr(progress, "FIRST_REPORT_SECONDS", 0)
    monkeypatch.setattr(progress.log, "isEnabledFor", lambda level: False)
    capsys.readouterr()
    resumed = load_dataset(spec, path, cache_directory=tmp_path / "cache")
    assert_allclose(resumed.features, expected, atol=1e-6)
    assert encoded_texts.count(ROWS[0][2]) == 1
    assert capsys.readouterr().err == "read 1 of 3 texts\nread 3 of 3 texts\n"


def test_progress_goes_to_an_enabled_log_with_time_left(monkeypatch, caplog):
    clock = [0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    reporter = progress.ProgressReporter("images", 1_000)
    with caplog.at_level(logging.INFO, progress.log.name):
        for clock[0] in (1, 4, 5, 44):
            reporter.advance(100)
    assert caplog.messages == [
        "read 200 of 1,000 images",
        "read 400 of 1,000 images, about 2 min left",
    ]


def test_images_reach_processor_at_own_size_and_are_cached(tmp_path, monkeypatch):
    table = save_image_encoder(tmp_path / "encoder")
    spec = make_data_study(kind="images", encoder=table, window=[0, 4_080])
    colour, grey = make_noise(0, (30, 45, 3)), make_noise(1, (3, 20))
    source, cache_directory = tmp_path / "scans", tmp_path / "cache"
    save_image(source / "cat/a.png", colour)
    save_dicom(source / "dog/b.dcm", 16 * grey.astype(np.uint16), bits=12)
    encoder = loading.load_encoder(spec.data.encoder)
    inputs = [encoder.preprocess(Image.fromarray(pixels)) for pixels in (colour, grey)]
    dataset = load_dataset(spec, source, cache_directory=cache_directory)
    assert_allclose(dataset.features, encoder.encode(inputs), atol=1e-6)
    assert dataset.render_row(0).startswith(b"\x89PNG")

    other_table = save_image_encoder(tmp_path / "other", seed=1)
    other_spec = make_data_study(**spec.data.model_dump() | {"encoder": other_table})
    other = load_dataset(other_spec, source, cache_directory=cache_directory)
    assert not np.allclose(other.features, dataset.features, atol=0.1)

    monkeypatch.setattr(loading, "load_encoder", None)
    assert inspect_source(spec, source).digest == dataset.digest == other.digest
    cached = load_dataset(spec, source, cache_directory=cache_directory)
    assert_array_equal(cached.features, dataset.features)
