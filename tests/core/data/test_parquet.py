from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet
import pytest

from fedmend.data import fingerprint_source, inspect_source, load_dataset
from tests.support.tables import CLEAN_CSV, ID_SPEC, SPEC, save_csv, save_parquet


def test_parquet_gives_same_digest(tmp_path):
    columns = {
        "Patient": pa.array(["007", "7", "008"], pa.large_string()),
        "age": [63, None, 41],
        "smoker": pa.array(["yes", "no", None]).dictionary_encode(),
        "st_depression": [2.3, -0.5, 1.125],
        "label": ["NA", "sévère", "NA"],
        "unused": [[1], [2], []],
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "data.parquet")
    assert (
        load_dataset(SPEC, tmp_path / "data.parquet").digest
        == load_dataset(SPEC, save_csv(tmp_path, CLEAN_CSV)).digest
    )


def test_parquet_uuid_and_decimal_columns_are_converted(tmp_path):
    sample_uuid = UUID(int=2**128 - 1)
    ids = pa.array([sample_uuid.bytes], pa.uuid())
    dataset = load_dataset(
        SPEC, save_parquet(tmp_path, patient=ids, st_depression=[Decimal("1.125")])
    )
    assert (dataset.ids, dataset.features[0, -1]) == ([str(sample_uuid)], 1.125)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"label": pa.array([b"\xf5"]).view(pa.string())}, "Invalid UTF8"),
        ({"age": [timedelta(days=63)]}, "column 'age' holds durations"),
        ({"age": [date(1960, 2, 1)]}, "'1960-02-01' is not a usable number"),
        ({"age": [[63]]}, "not single values"),
        ({"patient": pa.array([b"\xff"], pa.binary(1))}, "UTF8"),
    ],
)
def test_unsupported_parquet_column_is_reported(tmp_path, columns, cause):
    (problem,) = inspect_source(SPEC, save_parquet(tmp_path, **columns)).problems
    assert cause in problem


def test_parquet_directory_is_read_in_part_order_with_partition_columns(tmp_path):
    source = tmp_path / "table"
    for name in ("label=dog/part-10", "label=dog/part-2", "label=cat/part-0"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.table({"id": [name[10:]], "x": [1]}), source / name)
    fingerprint = fingerprint_source(ID_SPEC, source)
    (source / "_SUCCESS").touch()
    (source / "label=dog/.part-2.crc").touch()
    dataset = load_dataset(ID_SPEC, source)
    assert (dataset.ids, dataset.labels.tolist()) == (["part-0", "part-2", "part-10"], [0, 1, 1])
    (source / "label=dog/part-2").write_text("broken")
    assert fingerprint_source(ID_SPEC, source) != fingerprint
    assert "label=dog/part-2: not a readable" in inspect_source(ID_SPEC, source).problems[0]
