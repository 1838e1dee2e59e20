"""Frozen, pretrained Hugging Face models that map an image or a text to features."""
