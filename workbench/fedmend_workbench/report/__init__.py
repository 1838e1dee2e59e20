"""Presentation of a simulation's results, in the terminal and as an HTML report."""
