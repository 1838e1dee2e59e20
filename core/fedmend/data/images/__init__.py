"""Listing, decoding, embedding and caching of image files."""
