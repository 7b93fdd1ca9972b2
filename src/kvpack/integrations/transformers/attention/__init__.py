"""What a model's layers call: the mask function, the attention function, and the tensors that travel between them."""
