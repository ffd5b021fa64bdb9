# The model chooses: raps for classification, quantile for regression, residual for a point
# predictor, and band for a forecast.
