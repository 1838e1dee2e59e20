"""Differential privacy for each patient: accounting, the split of the budget, and noise."""
