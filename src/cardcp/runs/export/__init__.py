"""Writing a calibrated predictor as one ONNX file, by tracing the code that Python runs."""
