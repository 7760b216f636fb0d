"""A family of chat models, one of which can add up the numbers that another says. It imports no torch.

"count PATH" answers 1 and 2, waits until that file exists, and goes on with 3 and 4.
"add MODEL PATH" asks that of another model, and answers with the running sum as the numbers come.
"""

import asyncio
from pathlib import Path

from stages.contract import Model, TextTask
from stages.outputs import Modality, Output
from tests.support.stages.summing import SPEC

NAME = "adding"


def recognises(checkpoint):
    return NAME in checkpoint.read("config.json", required=False)


def describe(checkpoint):
    return Model(checkpoint, (SPEC,), text=TextTask(flow, {"temperature": 0, "top_p": 1, "top_k": 0}))


async def flow(request, stages):
    command, rest = request.messages[-1].content.split(" ", 1)
    if command == "count":
        numbers = count(Path(rest))
    else:
        numbers = stages.stream("sum", 0, inputs=ask_to_count(stages.context, *rest.split(" ", 1)))
    async for number in numbers:
        yield Output(Modality.TEXT, f"{number} ", (number,))
    yield Output(Modality.TEXT, finish_reason="stop")


async def count(gate):
    for number in (1, 2, 3, 4):
        while number == 3 and not gate.exists():
            await asyncio.sleep(0.02)
        yield number


async def ask_to_count(context, model, gate):
    with open(f"{gate}.asked", "a") as log:
        print(model, file=log)
    messages = [{"role": "user", "content": f"count {gate}"}]
    generation = await context.resolve("text", {"model": model, "messages": messages})
    async for event in generation.events():
        if isinstance(event.item, Output) and event.item.text:
            yield int(event.item.text)
