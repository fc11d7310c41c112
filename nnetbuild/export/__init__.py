"""Internal. Writing a network as an ONNX model that takes input of any length.

`export_onnx` rewrites convolutions to share their work (`sliced_network`), translates the graph
(`translation`), may quantize the result (`quantization`), and compares it with the network
(`verification`). A new component gets its ONNX form in `components`.
"""
