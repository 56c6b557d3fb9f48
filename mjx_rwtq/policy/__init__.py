"""The exported policy and its file formats: `.npz`, ONNX and C. Inference requires only NumPy."""
