"""Score pools of any size, and pick batches from them."""
