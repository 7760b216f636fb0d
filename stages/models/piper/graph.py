"""Splits a voice's ONNX graph into its encoder, its flow and its decoder.

The talker does the work between the first two in NumPy: it repeats each phoneme for its duration, and adds noise. That
lets a voice take a seed, change its speed exactly, and report its durations.
"""

import copy
import math
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from stages.errors import BadSetup


@dataclass(frozen=True)
class Subgraph:
    """Names the tensors at a subgraph's boundary. It may also read the inputs of the whole graph."""

    inputs: dict[str, str]  # by our name for each
    outputs: tuple[str, ...]


class Graph:
    def __init__(self, path: Path) -> None:
        try:
            self.model = onnx.load_model_from_string(path.read_bytes())
        except OSError as error:
            raise BadSetup(f"model: cannot read {path}: {error.strerror}") from error
        except DecodeError as error:
            raise BadSetup(f"model: {path} is cut short or damaged; delete it, and fetch it again") from error
        self.nodes = list(self.model.graph.node)
        try:
            duration_noise, prior_noise = (node for node in self.nodes if node.op_type == "RandomNormalLike")
            (durations,) = (node.output[0] for node in self.nodes if node.op_type == "Ceil")
            statistics = self._consumer("Conv", "enc_p.proj.weight").output[0]
            prior = self._consumer("Add", prior_noise.input[0]).output[0]
            latents = self._consumer("Conv", "dec.conv_pre.weight").input[0]
            _, second_upsampling, *_ = (node for node in self.nodes if node.op_type == "ConvTranspose")
            ((_, mask),) = (node.input for node in self.nodes if latents in node.output)
        except ValueError as error:
            raise BadSetup(f"model: {path} is not a Piper voice's graph") from error
        self.encoder = Subgraph({"noise": duration_noise.output[0]}, (durations, statistics))
        self.flow = Subgraph({"prior": prior, "mask": mask}, (latents,))
        self.decoder = Subgraph({"latents": latents}, (self.model.graph.output[0].name,))
        # The decoder in two parts. The first takes most of its context, and the second most of its time.
        self.coarse = Subgraph(self.decoder.inputs, (second_upsampling.input[0],))
        self.fine = Subgraph({"features": second_upsampling.input[0]}, self.decoder.outputs)

    def extract(self, part: Subgraph) -> onnx.ModelProto:
        """Returns a copy of the subgraph, as a model of its own."""
        graph, nodes = self.model.graph, self._nodes(part)
        read = {name for node in nodes for name in node.input}
        inputs, outputs = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
            for names in (part.inputs.values(), part.outputs)
        )
        inputs += [given for given in graph.input if given.name in read]
        weights = [weight for weight in graph.initializer if weight.name in read]
        cut = helper.make_graph(nodes, graph.name, inputs, outputs, weights)
        return helper.make_model(cut, ir_version=self.model.ir_version, opset_imports=self.model.opset_import)

    def receptive_field(self, part: Subgraph) -> tuple[int, int]:
        """Returns the subgraph's receptive field in frames on each side, and its output values for each frame."""
        fields = dict.fromkeys(part.inputs.values(), (0.0, 1))
        for node in self._nodes(part):
            if known := [fields[name] for name in node.input if name in fields]:
                frames, scale = max(known)
                if node.op_type in ("Conv", "ConvTranspose"):
                    sizes = {attribute.name: attribute.ints[0] for attribute in node.attribute if attribute.ints}
                    scale *= sizes.get("strides", 1)
                    frames += sizes.get("dilations", 1) * (sizes["kernel_shape"] - 1) / 2 / scale
                fields |= dict.fromkeys(node.output, (frames, scale))
        frames, scale = fields[part.outputs[0]]
        return math.ceil(frames), scale

    def _consumer(self, kind: str, tensor: str) -> onnx.NodeProto:
        (node,) = (node for node in self.nodes if node.op_type == kind and tensor in node.input)
        return node

    def _nodes(self, part: Subgraph) -> list[onnx.NodeProto]:
        wanted, given, nodes = set(part.outputs), {"", *part.inputs.values()}, []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                nodes.append(node)
                wanted |= set(node.input) - given
        return nodes[::-1]


def with_2d_convolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Gives each convolution a height of one. ONNX Runtime's direct kernels, which are faster, are for 2-D only."""
    if model.opset_import[0].version < 13:  # which made the axes of Squeeze an input
        return model
    graph, axes = model.graph, "height_axis"
    weights, nodes = {weight.name: weight for weight in graph.initializer}, []
    for node in map(copy.deepcopy, graph.node):
        if node.op_type != "Conv" or node.input[1] not in weights:
            nodes.append(node)
            continue
        if len(sizes := weights[node.input[1]].dims) == 3:  # it may be shared with an earlier node
            sizes.insert(2, 1)
        for attribute in node.attribute:
            if attribute.name == "pads":
                attribute.ints[:] = 0, attribute.ints[0], 0, attribute.ints[1]
            elif attribute.ints:
                attribute.ints.insert(0, 1)
        before, after = node.input[0], node.output[0]
        node.input[0], node.output[0] = f"{after}/input_2d", f"{after}/output_2d"
        nodes += [
            helper.make_node("Unsqueeze", [before, axes], [node.input[0]]),
            node,
            helper.make_node("Squeeze", [node.output[0], axes], [after]),
        ]
    graph.initializer.append(helper.make_tensor(axes, onnx.TensorProto.INT64, [1], [2]))
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model
