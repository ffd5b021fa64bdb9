# The model chooses: raps for classification, quantile for regression, residual for a point predictor.
