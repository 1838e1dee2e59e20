"""Readers of array samples, from an .npz file or from a function that the site provides."""
