"""Convert models of scikit-learn, LightGBM and XGBoost to ONNX, rounding as each library does.

A tree's answer jumps at its thresholds, so a step before it must give the library's number to the
last bit. The usual converters compute in float32, and do not. So the common steps (steps.py,
encoders.py) and the trees (forest.py) are written here, and skl2onnx converts the rest
(others.py).
"""
