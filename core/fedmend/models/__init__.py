"""Networks as functions of flat arrays, with their input scaling and their export format."""
