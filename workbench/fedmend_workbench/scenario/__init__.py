"""The scenario file, and the simulated sites, label noise and adversaries that it describes."""
