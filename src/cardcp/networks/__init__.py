"""The networks behind f_φ and the denoisers. Tensors in, tensors out."""
