"""Volumes saved as NIfTI, DICOM series and enhanced multi-frame DICOM.

Each function takes Hounsfield units of shape (slices, rows, columns) in the standard axial
orientation: indices grow towards the head, the back and the patient's left.
"""

import nibabel
import numpy as np
from pydicom.dataset import Dataset

from tests.support.samples import save_dicom

AXIAL = [1, 0, 0, 0, 1, 0]
CT_TAGS = {"Modality": "CT", "PatientID": "P1", "SeriesInstanceUID": "1.2.3"}


def save_nifti(path, values, axis_codes="RAS", spacings=(1, 1, 1)):
    """Write `values` with the axes `axis_codes`. `spacings` are those of x, y and z."""
    image = nibabel.Nifti1Image(values.T, np.diag([*np.multiply(spacings, (-1, -1, 1)), 1]))
    start, end = map(nibabel.orientations.axcodes2ornt, ("LPS", axis_codes))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.as_reoriented(nibabel.orientations.ornt_transform(start, end)).to_filename(path)
    return path


def save_series(directory, values, orientation=AXIAL, step=(0, 0, 1), **tags):
    """Write a file for each slice, `step` apart. Names and instance numbers are shuffled."""
    for index, number in enumerate(np.random.default_rng(0).permutation(len(values)).tolist()):
        slice_tags = {
            "ImageOrientationPatient": orientation,
            "ImagePositionPatient": [index * distance for distance in step],
            "InstanceNumber": number,
            "RescaleIntercept": -1_024 - index,
        }
        stored_values = (values[index] + 1_024 + index).astype(np.uint16)
        save_dicom(directory / f"IM{number}", stored_values, **CT_TAGS | slice_tags | tags)
    return directory


def make_group(**tags_by_sequence):
    """Return a functional group whose sequences have one item each."""
    group = Dataset()
    for keyword, tags in tags_by_sequence.items():
        (item := Dataset()).update(tags)
        setattr(group, keyword, [item])
    return group


def save_enhanced(path, values):
    """Write one file whose frames run from head to feet, each with its own intercept."""
    indices = np.arange(len(values))[::-1]
    groups = [
        make_group(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, index]},
            PixelValueTransformationSequence={"RescaleIntercept": -1_024 - index},
        )
        for index in indices.tolist()
    ]
    shared_group = make_group(PlaneOrientationSequence={"ImageOrientationPatient": AXIAL})
    return save_dicom(
        path,
        (values[indices] + 1_024 + indices[:, None, None]).astype(np.uint16),
        PerFrameFunctionalGroupsSequence=groups,
        SharedFunctionalGroupsSequence=[shared_group],
        **CT_TAGS,
    )
