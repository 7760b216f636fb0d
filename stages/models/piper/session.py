"""Runs a voice's subgraphs in ONNX Runtime."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime

from stages.contract import J, Stage, StageOptions
from stages.models.piper.graph import Graph, Subgraph
from stages.models.piper.voices import read_voices


class Session:
    def __init__(self, graph: Graph, part: Subgraph) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # one thread runs at ten times real time, and a pool would spin while idle
        options.enable_mem_pattern = False  # it would keep a plan for each length of input
        self.session = onnxruntime.InferenceSession(graph.extract(part), options, providers=["CPUExecutionProvider"])
        self.names = part.inputs
        self.has_speakers = any(given.name == "sid" for given in self.session.get_inputs())

    def __call__(self, speaker: int, **inputs: Any) -> list[Any]:
        """Takes and gives the arrays of one utterance, without the batch axis."""
        feeds = {self.names.get(name, name): np.asarray(value)[None] for name, value in inputs.items()}
        if "scales" in inputs:  # the one input that has no such axis
            feeds["scales"] = inputs["scales"]
        if self.has_speakers:
            feeds["sid"] = np.array([speaker], np.int64)
        return [output[0] for output in self.session.run(None, feeds)]


class OnnxStage(Stage[J]):
    def __init__(self, options: StageOptions) -> None:
        self.checkpoint = options.checkpoint
        self.voices = read_voices(self.checkpoint)

    def graphs(self) -> Iterator[tuple[str, Graph]]:
        """Yields each file's graph, one at a time, since each holds a whole voice's weights."""
        for file in dict.fromkeys(voice.file for voice in self.voices.values()):
            yield file, Graph(self.checkpoint.path(file))
