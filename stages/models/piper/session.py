"""Runs a voice's subgraphs in ONNX Runtime."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import onnxruntime

from stages.contract import J, Stage, StageOptions
from stages.models.piper.graph import Graph, Subgraph, with_2d_convolutions
from stages.models.piper.voices import read_voices

THREADS = 2  # on any machine, since the order of a sum depends on their number
LOADING_THREADS = 2
M = TypeVar("M")


class Session:
    def __init__(self, graph: Graph, part: Subgraph, *, as_2d: bool = False) -> None:
        model = with_2d_convolutions(graph.extract(part)) if as_2d else graph.extract(part)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the other stage needs these cores
        options.enable_mem_pattern = False  # it would keep a plan for each length of input
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:  # given bytes, a session would keep a copy of them
            file.write(model.SerializeToString())
            file.flush()
            self.session = onnxruntime.InferenceSession(file.name, options, providers=["CPUExecutionProvider"])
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

    def load(self, build: Callable[[Graph], M]) -> dict[str, M]:
        """Builds a model from each file's graph, by file. Only a few load at once, as each holds a whole voice."""
        paths = {voice.file: self.checkpoint.path(voice.file) for voice in self.voices.values()}
        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            return dict(zip(paths, pool.map(lambda path: build(Graph(path)), paths.values()), strict=True))
