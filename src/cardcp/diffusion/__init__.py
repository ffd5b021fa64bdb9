"""The diffusion process and its samplers. Tensors in, tensors out."""
