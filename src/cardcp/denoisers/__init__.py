"""The choices of `denoiser`. Tensors in, tensors out."""
