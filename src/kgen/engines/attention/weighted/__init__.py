"""Weighted sums, such as the gradients of attention. No softmax runs in them, since its sums are known."""
