"""Read NIfTI files, DICOM series and multi-frame DICOM as slices in a standard orientation."""
