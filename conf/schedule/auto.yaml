# The denoiser chooses: linear for paper, else cosine.
