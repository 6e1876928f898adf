"""The belief after the observed data, and the weighted nodes that carry it."""
