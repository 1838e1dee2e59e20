"""Measures of a model, its decision rule and comparisons of stages, computed from counts."""
