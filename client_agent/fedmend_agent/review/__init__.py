"""The local web page on which a reader answers a grant, one case at a time."""
