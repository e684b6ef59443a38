"""Attention and its gradients: two products in a row, whose middle never reaches memory."""
