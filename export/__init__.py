"""From a checkpoint to one ONNX graph with custom ops."""
