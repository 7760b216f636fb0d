"""A runtime with no HTTP, over stages whose outputs a test scripts."""

from graph.config.schema import Config
from graph.runtime.context import ServerRuntime
from graph.runtime.served_models import ServedModels
from stages.checkpoint import Checkpoint
from stages.contract import Job, Model, Stage, StageSpec
from stages.core.step_loop import StepLoop
from stages.messages import Usage


class LoopHandle(StepLoop):
    colocated = frozenset()


class ScriptedStage(Stage):
    """Takes a step for each output that `script` gives for a message, and counts each as a token."""

    max_batch = 8

    def __init__(self, script):
        self.script, self.messages, self.made = script, [], 0

    def open(self, message):
        self.messages.append(message)
        outputs = self.script(message)
        return Job(total=len(outputs), relayed=outputs)

    def step(self, jobs):
        for job in jobs:
            job.outputs.append(job.relayed[job.done])
            job.done, self.made = job.done + 1, self.made + 1
            job.usage = Usage(text=7, output=job.done)


def scripted_runtime(models, **config):
    """`models` has each model's tasks and stages, both by name."""
    served, handles = ServedModels({}), {}
    for model, (tasks, stages) in models.items():
        served.models[model] = Model(Checkpoint(model), tuple(StageSpec(name, "", 1) for name in stages), **tasks)
        handles |= {f"{model}/{name}": LoopHandle(lambda stage=stage: stage) for name, stage in stages.items()}
    return ServerRuntime(served, handles, Config(**config))
