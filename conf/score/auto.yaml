# The model chooses: raps for classes, quantile for numbers, residual for a point predictor.
