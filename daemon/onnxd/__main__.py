from onnxd.cli import app

app(prog_name="onnxd")
