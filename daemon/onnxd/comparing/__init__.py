"""`onnxd compare`: published versions and any ONNX files, on one data set."""
