"""Silero VAD's released weights in a graph of matmuls, which gives the same probabilities in a third of the time.

The released graph convolves each frame's few time steps alone. Here a layer is one matmul over all frames.
"""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL_FILE = "data/silero_vad_16k_sequence.onnx"
STEPS, HOP, SPAN = 4, 128, 256  # of each frame's STFT; the last step ends in a reflection of the frame
STRIDES = (1, 2, 2, 1)  # of the encoder's convolutions
GRAPH = """
<ir_version: 8, opset_import: ["": 16]>
vad (float[frames, 4, 256] steps, float[1, 1, 128] h, float[1, 1, 128] c)
    => (float[frames] speech, float[1, 1, 128] next_h, float[1, 1, 128] next_c)
<int64[2] by_frame = {0, -1}, int64[3] as_sequence = {-1, 1, 128}, int64[1] flat = {-1}>
{
    real = MatMul(steps, cosines)
    imaginary = MatMul(steps, sines)
    real_power = Mul(real, real)
    imaginary_power = Mul(imaginary, imaginary)
    power = Add(real_power, imaginary_power)
    magnitudes = Sqrt(power)
    x0 = Reshape(magnitudes, by_frame)
    y0 = Gemm(x0, weight0, bias0)
    x1 = Relu(y0)
    y1 = Gemm(x1, weight1, bias1)
    x2 = Relu(y1)
    y2 = Gemm(x2, weight2, bias2)
    x3 = Relu(y2)
    y3 = Gemm(x3, weight3, bias3)
    x4 = Relu(y3)
    sequence = Reshape(x4, as_sequence)
    states, next_h, next_c = LSTM<hidden_size = 128>(sequence, lstm_input, lstm_hidden, lstm_bias, , h, c)
    by_row = Reshape(states, by_frame)
    x5 = Relu(by_row)
    logits = Gemm(x5, output_weight, output_bias)
    column = Sigmoid(logits)
    speech = Reshape(column, flat)
}
"""
Array = NDArray[np.float32]


def stft_steps(frames: Array) -> Array:
    """The graph's input, as (frames, STEPS, SPAN), from frames that each begin with their context."""
    steps, last = np.empty((len(frames), STEPS, SPAN), np.float32), frames[:, (STEPS - 1) * HOP :]
    steps[:, :-1] = np.lib.stride_tricks.sliding_window_view(frames, SPAN, axis=1)[:, ::HOP]
    steps[:, -1, : last.shape[1]] = last
    steps[:, -1, last.shape[1] :] = last[:, ::-1][:, 1 : 1 + SPAN - last.shape[1]]
    return steps


def released_file() -> Path:
    """Importing `silero_vad` would import torch, so only the package's data is read."""
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'silero_vad'")
    return Path(package.origin).parent / MODEL_FILE


def build() -> bytes:
    """The serialised ONNX model."""
    import onnx

    model, released = onnx.parser.parse_model(GRAPH), onnx.load(released_file()).graph
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in _weights(released))
    return bytes(model.SerializeToString())


def _weights(released: Any) -> list[tuple[str, Array]]:
    import onnx

    named = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in released.initializer}
    lstm = next(node for node in released.node if node.op_type == "LSTM").input[1:4]
    weights = [
        *zip(("cosines", "sines"), np.split(named["stft.forward_basis_buffer"][:, 0].T, 2, axis=1), strict=True),
        *zip(("lstm_input", "lstm_hidden", "lstm_bias"), (named[name] for name in lstm), strict=True),
        ("output_weight", named["output.weight"][0]),
        ("output_bias", named["output.bias"]),
    ]
    steps = STEPS
    for layer, stride in enumerate(STRIDES):
        matrix = _as_matrix(named[f"encoder.{layer}.weight"], steps, stride)
        steps = -(-steps // stride)
        weights += [(f"weight{layer}", matrix), (f"bias{layer}", np.tile(named[f"encoder.{layer}.bias"], steps))]
    return weights


def _as_matrix(kernel: Array, steps: int, stride: int) -> Array:
    """A convolution (out, in, 3) with a padding of 1, as a matrix from (steps, in) to (fewer steps, out)."""
    taps = np.arange(steps)[:, None, None] == np.arange(0, steps, stride)[:, None] + np.arange(-1, 2)
    return np.einsum("stk,oik->sito", taps, kernel).reshape(steps * kernel.shape[1], -1)
