"""Bundles that run with onnxruntime, PyAV and NumPy alone."""
