"""Levels worked by hand from DICOM PS3.3 C.7.6.3 and C.11."""

import base64
import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels.decoders.base import get_decoder

from fedmend.data import DataError, load_dataset
from fedmend.data.dataset import hash_sample
from tests.support.samples import make_data_study, save_dicom


def load_row(path, width=4, channel_count=1, **data):
    spec = make_data_study(kind="images", shape=[channel_count, 1, width], **data)
    return load_dataset(spec, path, labelled=False)


def make_table(descriptor, entries):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", descriptor)
    table.add_new("LUTData", "OW" if isinstance(entries, bytes) else "US", entries)
    return [table]


def save_row(path, values, dtype=np.uint16, photometric="MONOCHROME2", **tags):
    return save_dicom(path, np.array([values], dtype), photometric, **tags)


HALVED_RAMP = bytes(index // 2 for index in range(512))
GREY_CASES = {
    "padding": (
        {"values": [-2_000, 100, 150, 300], "dtype": np.int16},
        {"Modality": "MR", "PixelPaddingValue": -2_000},
        [0, 0, 0.25, 1],
    ),
    "padding range, inverted": (
        {"values": [3, 100, 150, 300], "photometric": "MONOCHROME1"},
        {"Modality": "MR", "PixelPaddingValue": 5, "PixelPaddingRangeLimit": 0},
        [0, 1, 0.75, 0],
    ),
    "packed 8-bit VOI table": (
        {"values": [0, 102, 306, 4_000]},
        {"VOILUTSequence": make_table([512, 0, 8], HALVED_RAMP)},
        [0, 0.2, 0.6, 1],
    ),
    "8-bit VOI table in words": (
        {"values": [0, 102, 306, 4_000]},
        {"VOILUTSequence": make_table([512, 0, 8], list(HALVED_RAMP))},
        [0, 0.2, 0.6, 1],
    ),
    "9-bit VOI table from -2": (
        {"values": [-9, -1, 0, 9], "dtype": np.int16},
        {"VOILUTSequence": make_table([3, 65_534, 9], [0, 73, 511])},
        [0, 1 / 7, 1, 1],
    ),
    "12-bit modality table": (
        {"values": [0, 11, 12, 99], "bits": 12},
        {"ModalityLUTSequence": make_table([3, 10, 12], [0, 819, 4_095])},
        [0, 0.2, 1, 1],
    ),
    "one negative pixel": (
        {"values": [-1, 0, 819, 1_638], "dtype": np.int16, "bits": 12},
        {},
        [0, 0, 0.2, 0.4],
    ),
    "empty tags": (
        {"values": [0, 819, 1_638, 4_095], "bits": 12},
        dict.fromkeys(["RescaleSlope", "RescaleIntercept", "WindowCenter", "NumberOfFrames"])
        | {"PixelPaddingValue": None, "VOILUTSequence": [pydicom.Dataset()]},
        [0, 0.2, 0.4, 1],
    ),
    "inverse presentation": (
        {"values": [0, 819, 1_638, 4_095], "bits": 12},
        {"PresentationLUTShape": "INVERSE"},
        [1, 0.8, 0.6, 0],
    ),
    "inverse presentation of MONOCHROME1": (
        {"values": [0, 819, 1_638, 4_095], "bits": 12, "photometric": "MONOCHROME1"},
        {"PresentationLUTShape": "INVERSE"},
        [1, 0.8, 0.6, 0],
    ),
}


@pytest.mark.parametrize("name", GREY_CASES)
def test_grey_dicom_gives_expected_levels(tmp_path, name):
    pixels, tags, expected = GREY_CASES[name]
    dataset = load_row(save_row(tmp_path / "a.dcm", **pixels, **tags))
    assert_allclose(dataset.features.ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_monochrome1_with_12_bits_in_16_is_inverted_within_window(tmp_path, dtype):
    file = save_row(tmp_path / "a.dcm", [0, 819, 1_638, 4_095], dtype, "MONOCHROME1")
    assert_allclose(load_row(file, window=[0, 4_095]).features.ravel(), [1, 0.8, 0.6, 0])


@pytest.mark.parametrize(
    ("name", "former_levels"),
    [
        ("padding", np.float32([0, 2_100, 2_150, 2_300]) / np.float32(2_300)),
        ("one negative pixel", np.float32([0, 1, 820, 1_639]) / np.float32(1_639)),
        ("inverse presentation", np.float32([0, 819, 1_638, 4_095]) / np.float32(4_095)),
    ],
)
def test_former_digest_finds_row_only_while_file_is_unchanged(tmp_path, name, former_levels):
    pixels, tags, _ = GREY_CASES[name]
    file, digest = save_row(tmp_path / "a.dcm", **pixels, **tags), hash_sample(former_levels).hex()
    dataset = load_row(file)
    assert dataset.compute_row_digest(0) != digest
    assert dataset.find_row_index("a.dcm", digest) == 0
    assert dataset.find_row_index(f"a.dcm~{digest[:8]}", digest) == 0
    save_row(file, **pixels | {"values": pixels["values"][::-1]}, **tags)
    assert load_row(file).find_row_index("a.dcm", digest) is None


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
@pytest.mark.parametrize(("bit_depth", "scale"), [(16, 256), (16, 1), (8, 1), (8, 256)])
def test_palette_gives_expected_colours(tmp_path, syntax, bit_depth, scale):
    tags = pydicom.dcmread(save_row(tmp_path / "a.dcm", [0, 2, 3, 9], np.uint8, bits=8))
    tags.PhotometricInterpretation, tags["PixelData"].VR = "PALETTE COLOR", "OB"
    tags.file_meta.TransferSyntaxUID = syntax
    palette = {"Red": [0, 51, 255], "Green": [255, 102, 0], "Blue": [51, 51, 51]}
    for colour, entries in palette.items():
        words = (scale * np.array(entries)).astype("<u2" if syntax.is_little_endian else ">u2")
        tags.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [3, 1, bit_depth])
        tags.add_new(f"{colour}PaletteColorLookupTableData", "OW", words.tobytes())
    pydicom.dcmwrite(tmp_path / "a.dcm", tags)
    actual = load_row(tmp_path / "a.dcm", channel_count=3).features[0, :, 0]
    assert_allclose(actual, [[0, 0.2, 1, 1], [1, 0.4, 0, 0], [0.2] * 4])


@pytest.mark.parametrize("has_file_meta", [True, False])
@pytest.mark.parametrize("is_implicit", [True, False])
def test_dicom_without_preamble_is_read(tmp_path, has_file_meta, is_implicit):
    tags = pydicom.dcmread(save_row(tmp_path / "scan", [0, 819, 1_638, 4_095], bits=12))
    tags.preamble = None
    if is_implicit:
        tags.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    if not has_file_meta:
        del tags.file_meta
    pydicom.dcmwrite(tmp_path / "scan", tags, implicit_vr=is_implicit, little_endian=True)
    assert_allclose(load_row(tmp_path / "scan").features.ravel(), [0, 0.2, 0.4, 1])


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Rows": None}, "the DICOM file lacks Rows"),
        ({"Rows": 9}, r"pixel data \(Explicit VR Little Endian\) is truncated"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "lookup table lacks its descriptor"),
    ],
)
def test_invalid_dicom_is_reported_with_cause(tmp_path, tags, cause):
    with pytest.raises(DataError, match=cause):
        load_row(save_row(tmp_path / "a.dcm", [0, 1, 2, 3], **tags))


def test_missing_codec_names_the_extra_and_changes_no_other_digest(monkeypatch):
    samples = Path(pydicom.__file__).parent / "data" / "test_files"
    baseline_file = samples / "SC_rgb_dcmtk_+eb+cy+s2.dcm"
    expected_digest = load_row(baseline_file, 100).digest
    assert load_row(samples / "SC_rgb_jpeg_gdcm.dcm", 100).features.max() > 0.4
    for syntax in (uid.JPEGLosslessSV1, uid.JPEGBaseline8Bit):
        monkeypatch.delitem(get_decoder(syntax)._available, "pylibjpeg")
    assert load_row(baseline_file, 100).digest == expected_digest
    with pytest.raises(DataError, match=r"Lossless.*pip install 'fedmend\[dicom-codecs\]'"):
        load_row(samples / "SC_rgb_jpeg_gdcm.dcm")


HTJ2K_RAMP = base64.b64decode(
    "/0//UQApQAAAAAAEAAAABAAAAAAAAAAAAAAABAAAAAQAAAAAAAAAAAABDwEB/1AACAACAAAACv9SAAwAAgABAAUEBEAB"
    "/1wAEyCIkJCQkJCQkJCQkJCQiIiI/2QAFwABT3BlbkpQSCBWZXIgMC4zMy4wLv+QAAoAAAAAAEQAAf+TwAAm/38EB3QA"
    "AAAAwAATQAATAMrMBId0ADAzBYd0AMAAKiAAFQAgAkT8BAJ0AIaIhogBQ1QA/9k="
)
"""The 4 × 4 values 0, 4369, ..., 65535, encoded losslessly by OpenJPH."""


@pytest.mark.parametrize("syntax", [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K])
def test_htj2k_is_decoded_exactly(tmp_path, syntax):
    tags = pydicom.dcmread(path := save_dicom(tmp_path / "a.dcm", np.zeros((4, 4), np.uint16)))
    tags.file_meta.TransferSyntaxUID = syntax
    tags.add_new("PixelData", "OB", encapsulate([HTJ2K_RAMP]))
    tags.save_as(path)
    dataset = load_dataset(make_data_study(kind="images", shape=[1, 4, 4]), path, labelled=False)
    assert_allclose(dataset.features.ravel(), np.arange(16) / 15, atol=1e-7)


def encode_16_bit_png(row, colour_type):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", len(row), 1, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"\0" + np.array(row, ">u2").tobytes()),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def encode_16_bit_tiff(row, is_compressed):
    data = np.array(row, "<u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: len(row), 257: 1, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 110}
    tags |= {277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode_16_bit_png([[819, 1_638, 9_999]], 2), [0.2, 0.4, 1]),
        (encode_16_bit_png([[819, 1_638, 0, 65_535]], 6), [0.2, 0.4, 0]),
        (encode_16_bit_png([[819, 65_535]], 4), [0.2] * 3),
        (encode_16_bit_tiff([[819, 1_638, 0]], False), [0.2, 0.4, 0]),
        (encode_16_bit_tiff([[819, 1_638, 0]], True), [0.2, 0.4, 0]),
    ],
    ids=["RGB", "RGBA", "grey and alpha", "TIFF", "deflated TIFF"],
)
def test_window_applies_to_16_bit_colour(tmp_path, content, expected):
    (tmp_path / "a.png").write_bytes(content)
    dataset = load_row(tmp_path / "a.png", 1, 3, window=[0, 4_095])
    assert_allclose(dataset.features.ravel(), expected)
    unwindowed = load_row(tmp_path / "a.png", 1, 3)
    assert dataset.find_row_index("a.png", unwindowed.compute_row_digest(0)) == 0
