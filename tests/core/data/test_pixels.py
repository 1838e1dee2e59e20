import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from fedmend.data import DataError, load_dataset
from tests.support.samples import make_data_study, make_noise, save_dicom, save_image

RAMP = np.linspace(0, 65_535, 64).astype(np.uint16).reshape(8, 8)
DICOM_SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def load_images(path, shape=(1, 8, 8), **data):
    return load_dataset(make_data_study(kind="images", shape=shape, **data), path, labelled=False)


def load_pixels(path, shape=(1, 8, 8), **data):
    return load_images(path, shape, **data).features[0]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_ramp_keeps_its_range(tmp_path, name):
    assert_allclose(load_pixels(save_image(tmp_path / name, RAMP))[0], RAMP / 65_535, atol=1e-7)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 8, 8), (1, 5, 3), (3, 16, 16)])
def test_bit_depth_format_and_polarity_give_identical_pixels(tmp_path, shape):
    grey = make_noise(0)
    grey_16_bit = grey.astype(np.uint16) * 257
    files = [
        save_image(tmp_path / "8.tif", grey, compression="tiff_lzw"),
        save_image(tmp_path / "16.png", grey_16_bit),
        save_image(tmp_path / "big-endian.tif", grey_16_bit.astype(">u2")),
        save_image(tmp_path / "white-is-zero.tif", ~grey_16_bit, tiffinfo={262: 0}),
        save_image(tmp_path / "float.tif", grey / np.float32(255)),
        save_image(tmp_path / "alpha.png", np.dstack([grey, np.full_like(grey, 255)])),
        save_dicom(tmp_path / "8.dcm", grey, bits=8),
        save_dicom(tmp_path / "no-suffix", grey_16_bit),
        save_dicom(tmp_path / "inverted.dcm", ~grey_16_bit, "MONOCHROME1"),
    ]
    expected = load_pixels(save_image(tmp_path / "8.png", grey), shape)
    for file in files:
        assert_array_equal(load_pixels(file, shape), expected, file.name)


def test_rgb_palette_and_dicom_colour_is_channels_first(tmp_path):
    colour = make_noise(1, (8, 8, 3))
    Image.fromarray(colour).quantize(64).save(tmp_path / "palette.png")
    save_image(tmp_path / "rgb.png", colour)
    save_dicom(tmp_path / "rgb.dcm", colour, "RGB", bits=8)
    for file in tmp_path.iterdir():
        assert_allclose(load_pixels(file, (3, 8, 8)), colour.transpose(2, 0, 1) / 255, atol=1e-7)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(tmp_path, name, orientation, quarter_turns):
    upright = np.kron(make_noise(2, (2, 3)), np.ones((8, 8), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = save_image(tmp_path / name, np.rot90(upright, quarter_turns), exif=exif)
    assert_allclose(load_pixels(file, (1, 16, 24))[0], upright / 255, atol=0.01)


def test_reduced_jpeg_decoding_approximates_full_decoding(tmp_path):
    smooth = np.asarray(Image.fromarray(make_noise(3, (6, 6, 3))).resize((1100, 1100)))
    file = save_image(tmp_path / "a.jpg", smooth)
    full = np.asarray(Image.open(file).resize((32, 32), Image.Resampling.BILINEAR))
    assert_allclose(load_pixels(file, (3, 32, 32)), full.transpose(2, 0, 1) / 255, atol=0.02)


@pytest.mark.parametrize("modality", ["CT", "OT"])
def test_dicom_rescale_is_applied_before_window(tmp_path, modality):
    hounsfield_values = make_noise(4, level_count=2_000, dtype=np.int16) - 1_000
    signed = save_dicom(tmp_path / "a.dcm", hounsfield_values, Modality=modality)
    stored = ((hounsfield_values + 1_024) * 2).astype(np.uint16)
    tags = {"Modality": modality, "RescaleSlope": 0.5, "RescaleIntercept": -1_024}
    rescaled = save_dicom(tmp_path / "b.dcm", stored, **tags)
    assert_array_equal(load_pixels(signed), load_pixels(rescaled))
    assert_allclose(
        load_pixels(rescaled, window=[-100, 300])[0], ((hounsfield_values + 100) / 400).clip(0, 1)
    )


def test_study_window_applies_to_both_polarities_but_not_to_8_bit_images(tmp_path):
    values = make_noise(4, level_count=4_096, dtype=np.uint16)
    save_image(tmp_path / "a.png", values)
    save_image(tmp_path / "b.tif", ~values, tiffinfo={262: 0})
    save_dicom(tmp_path / "c.dcm", values, bits=12)
    save_dicom(tmp_path / "d.dcm", 4_095 - values, "MONOCHROME1", 12)
    save_dicom(tmp_path / "e.dcm", ~values.astype(np.int16), "MONOCHROME1")
    for features in load_images(tmp_path, window=[100, 3_000]).features:
        assert_allclose(features[0], ((values - 100.0) / 2_900).clip(0, 1), atol=1e-6)
    eight_bit_file = save_dicom(tmp_path / "f.dcm", make_noise(4), bits=8)
    assert_allclose(
        load_pixels(eight_bit_file, window=[100, 3_000])[0], make_noise(4) / 255, atol=1e-6
    )


@pytest.mark.parametrize("min_value", [-1, 0, 50])
def test_mr_without_window_uses_its_own_range(tmp_path, min_value):
    values = np.arange(64, dtype=np.int16).reshape(8, 8)
    file = save_dicom(tmp_path / "a.dcm", min_value + 10 * values, Modality="MR")
    assert_allclose(load_pixels(file)[0], values / 63, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_single_frame_sample_that_pydicom_decodes_is_read():
    images = []
    for file in DICOM_SAMPLES.glob("*.dcm"):
        try:
            images.append(load_pixels(file, (3, 128, 128)))
        except DataError as error:
            if "frames" not in str(error):
                with pytest.raises((AttributeError, RuntimeError, ValueError, StopIteration)):
                    pydicom.pixels.pixel_array(pydicom.dcmread(file, force=True))
    assert len(images) > 45
    assert all(0 <= image.min() < image.max() - 0.05 and image.max() < 1.0001 for image in images)


def test_ct_file_window_affects_view_but_not_features(tmp_path):
    hounsfield_values = make_noise(5, level_count=2_000, dtype=np.int16) - 1_000
    file = save_dicom(
        tmp_path / "a.dcm", hounsfield_values, Modality="CT", WindowCenter=40, WindowWidth=400
    )
    assert_allclose(load_pixels(file)[0], (hounsfield_values + 1_024) / 4_095, atol=1e-7)
    rendered = np.asarray(Image.open(io.BytesIO(load_images(file).render_row(0))))
    assert_allclose(rendered / 255, ((hounsfield_values + 160) / 399).clip(0, 1), atol=0.003)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_file_window_matches_pydicom(tmp_path, function, photometric):
    stored = make_noise(6, level_count=4_096, dtype=np.uint16)
    tags = {"WindowCenter": [2_000, 9], "WindowWidth": [1_500, 9], "VOILUTFunction": function}
    file = save_dicom(tmp_path / "a.dcm", stored, photometric, 12, **tags)
    expected = pydicom.pixels.apply_windowing(stored, pydicom.dcmread(file)) / 4_095
    expected = 1 - expected if photometric == "MONOCHROME1" else expected
    assert_allclose(load_pixels(file)[0], expected, atol=1e-6)


def test_voi_lookup_table_is_applied(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4, 0, 10])
    table.add_new("LUTData", "US", [0, 100, 900, 1_023])
    stored = make_noise(7, level_count=4, dtype=np.uint16)
    file = save_dicom(tmp_path / "a.dcm", stored, VOILUTSequence=[table])
    assert_allclose(load_pixels(file)[0], np.array([0, 100, 900, 1_023])[stored] / 1_023)


def test_all_transfer_syntaxes_give_identical_pixels():
    expected = load_pixels(DICOM_SAMPLES / "MR_small.dcm", (1, 64, 64))
    assert expected.std() > 0.1
    for syntax in ("RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"):
        assert_array_equal(
            load_pixels(DICOM_SAMPLES / f"MR_small_{syntax}.dcm", (1, 64, 64)), expected
        )


def test_rendered_png_has_no_source_metadata(tmp_path):
    twelve_bits = make_noise(8, (1_200, 2_400), 4_096, np.uint16)
    view = load_images(save_dicom(tmp_path / "a.dcm", twelve_bits, PatientName="Zzyzx")).render_row(
        0
    )
    image = Image.open(io.BytesIO(view))
    assert (image.size, image.getextrema(), image.info) == ((1_024, 512), (0, 255), {})


def make_png_header(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0), b"IDAT"]
    framed = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.filterwarnings("error")
def test_every_invalid_file_is_reported_with_cause(tmp_path):
    content = save_image(tmp_path / "valid.png", make_noise(9, (64, 64))).read_bytes()
    (tmp_path / "truncated.png").write_bytes(content[: len(content) // 2])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "large.png").write_bytes(make_png_header(10_000))
    (tmp_path / "huge.png").write_bytes(make_png_header(100_000))
    (tmp_path / "dangling.png").symlink_to("nowhere")
    (tmp_path / "report.dcm").write_bytes((DICOM_SAMPLES / "reportsi.dcm").read_bytes())
    os.mkfifo(tmp_path / "pipe.png")
    save_image(tmp_path / "pages.tif", make_noise(0), append_images=[Image.new("L", (8, 8))])
    save_image(tmp_path / "nan.tif", np.full((8, 8), np.nan, np.float32))
    save_dicom(tmp_path / "multiframe.dcm", make_noise(0, (5, 8, 8)), bits=8)
    with pytest.raises(DataError) as error_info:
        load_images(tmp_path)
    cause_by_name = dict(problem.split(": ", 1) for problem in error_info.value.problems)
    expected = {
        "truncated.png": "truncated",
        "empty.jpg": "not a PNG",
        "multiframe.dcm": "5 frames",
        "dangling.png": "No such file",
        "large.png": "80,000,000 pixels",
        "nan.tif": "NaN",
        "pages.tif": "2 frames",
        "pipe.png": "not a file",
        "report.dcm": "no image",
        "huge.png": "80,000,000 pixels",
    }
    assert cause_by_name.keys() == expected.keys()
    assert all(cause in cause_by_name[name] for name, cause in expected.items()), cause_by_name
