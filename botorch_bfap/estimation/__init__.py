"""From a partition and a target to a gain with its error."""
