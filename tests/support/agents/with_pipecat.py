"""A pipecat pipeline asks for a story, interrupts it to ask for the weather, and prints what happened as JSON."""

import asyncio
import json

from microphone import FORECAST, INSTRUCTIONS, RATE, URL, Microphone, until
from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner

CITY = {"city": {"type": "string", "maxLength": 20}}


class Tap(FrameProcessor):
    def __init__(self):
        super().__init__()
        self.frames = []

    def of(self, kind):
        return [frame for frame in self.frames if isinstance(frame, kind)]

    def text(self):
        return "".join(frame.text for frame in self.of(frames.TTSTextFrame))

    def seconds(self):
        return sum(len(frame.audio) for frame in self.of(frames.TTSAudioRawFrame)) / 2 / RATE

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        self.frames.append(frame)
        await self.push_frame(frame, direction)


async def main():
    audio = events.AudioConfiguration(input=events.AudioInput(transcription=events.InputAudioTranscription()))
    session = events.SessionProperties(instructions=INSTRUCTIONS, audio=audio, tool_choice="none", max_output_tokens=80)
    settings = OpenAIRealtimeLLMService.Settings(session_properties=session)
    llm = OpenAIRealtimeLLMService(api_key="none", base_url=f"ws{URL[4:]}/realtime", settings=settings)
    calls, answers = [], []

    async def choose(tool_choice, tools):
        update = events.SessionProperties(tool_choice=tool_choice, tools=None)
        update.tools = tools
        await llm.send_client_event(events.SessionUpdateEvent(session=update))

    async def weather(call):
        calls.append([call.function_name, call.arguments])
        await choose("none", [])
        await call.result_callback(FORECAST)

    @llm.event_handler("on_conversation_item_created")
    async def created(_, item_id, item):
        answers.extend([item_id] * (item.role == "assistant"))

    llm.register_function("weather", weather)
    tool = FunctionSchema("weather", "The forecast.", CITY, ["city"])
    user, assistant = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": "Say hello."}], [tool]))
    ears, speaker = Tap(), Tap()
    worker = PipelineWorker(Pipeline([user, ears, llm, speaker, assistant]), enable_rtvi=False)
    await (runner := WorkerRunner(handle_sigint=False)).add_workers(worker)
    running = asyncio.create_task(runner.run())
    await worker.queue_frame(frames.LLMRunFrame())
    microphone = Microphone(lambda pcm: worker.queue_frame(frames.InputAudioRawFrame(pcm, RATE, 1)))
    await until(lambda: speaker.of(frames.TTSStoppedFrame))
    await asyncio.sleep(speaker.seconds())  # a greeting that was cut at a chance word would change the story

    microphone.say("story")
    await until(lambda: ears.of(frames.TranscriptionFrame))
    speaker.frames.clear()
    await until(lambda: speaker.of(frames.TTSAudioRawFrame))
    story = answers[-1]
    await choose("required", [{"type": "function", **tool.to_default_dict()}])
    await asyncio.sleep(1.5)
    microphone.say("weather")
    await until(lambda: calls)
    sent = speaker.text()
    speaker.frames.clear()
    await until(lambda: speaker.of(frames.TTSAudioRawFrame) and speaker.of(frames.TTSStoppedFrame))
    result = {
        "turns": [frame.text for frame in ears.of(frames.TranscriptionFrame)],
        "sent": sent,
        "kept": (await llm.retrieve_conversation_item(story)).content[0].transcript,
        "calls": calls,
        "answer": speaker.text(),
        "answer_s": speaker.seconds(),
        "errors": [str(frame) for frame in ears.of(frames.ErrorFrame)],
    }
    print(json.dumps(result))
    microphone.task.cancel()
    await worker.cancel()
    await running


asyncio.run(main())
