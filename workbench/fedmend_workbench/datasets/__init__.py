"""Loading of the labelled data sets that a scenario partitions among its sites."""
