// The Talk tab: a spoken conversation over /v1/realtime. The history keeps its text.

import { connectionLost, failure, openSocket } from "../api.js";
import { numberField, textField } from "../controls/fields.js";
import { el, fill } from "../dom.js";
import { listen } from "../microphone.js";
import { Timeline } from "../timeline.js";
import { bytesOf } from "../values.js";
import { bubble, logOf } from "./chat.js";
import { Player } from "./player.js";
import { languageField } from "./transcribe.js";

const INTERRUPTED = "You interrupted this answer, so the model keeps only what you heard.";
const CLOCK = { type: "function", name: "get_time", description: "The user's local date and time." };
const TOOL_CHOICES = { auto: "When the model asks", required: "Before each answer" };

class Call {
  turns = new Map(); // by item id
  log = logOf([]);

  constructor(run, socket) {
    Object.assign(this, { run, socket });
  }

  get said() {
    return [...this.turns.values()].filter(({ text, note }) => text || note);
  }

  send(type, fields) {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify({ type, ...fields }));
  }

  change(id, changes) {
    if (!this.turns.has(id)) return;
    Object.assign(this.turns.get(id), changes);
    const following = this.log.scrollHeight - this.log.scrollTop - this.log.clientHeight < 40;
    fill(this.log, this.said.map(bubble));
    if (this.said.length) this.run.reveal(this.log);
    if (following) this.log.scrollTop = this.log.scrollHeight;
  }

  // Stops the answer that is playing, and tells the server how much of it was heard.
  hush() {
    const { player, playingId: item_id } = this;
    if (!player) return;
    if (player.time < player.length - 0.001 || this.isAnswering) {
      this.send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms: Math.max(Math.floor(1000 * player.time), 0) });
      this.send("conversation.item.retrieve", { item_id });
    }
    player.context.close();
    this.player = undefined;
  }

  play({ item_id, delta }) {
    if (item_id !== this.playingId) {
      this.hush();
      [this.player, this.playingId] = [new Player(), item_id];
      this.run.timeline.mark("first audio");
      this.run.timeline.end();
    }
    this.player?.add(bytesOf(delta));
    this.player?.play();
  }

  runTools(calls) {
    const output = new Date().toLocaleString("en", { dateStyle: "full", timeStyle: "short" });
    for (const { id, call_id, name } of calls) {
      this.send("conversation.item.create", { item: { type: "function_call_output", call_id, output } });
      this.change(id, { role: "assistant", note: `${name}: ${output}` });
    }
    if (calls.length && !this.isHearing) this.send("response.create", { response: { tool_choice: "none" } });
  }

  finish({ status, status_details, metrics, output }) {
    this.isAnswering = false;
    this.runTools(output.filter(({ type }) => type === "function_call"));
    if (status === "failed") this.run.panel.showError(failure(status_details.error));
    const stages = Object.entries(metrics.first_audio_stages ?? {}).map(([stage, ms]) => [stage, ms / 1000]);
    if (status === "cancelled" || !stages.length) return;
    this.run.timeline.measured(Object.fromEntries(stages));
    this.run.timeline.render();
  }

  // The session outlasts an error, but a call cannot begin if its settings were refused.
  showError(error) {
    if (!this.isReady) throw failure(error);
    if (error.code === "conversation_already_has_active_response") return;
    this.run.panel.showError((this.lastError = failure(error)));
  }

  receive(event) {
    const { type, item, item_id: id } = event;
    this.lastError = undefined; // the server gives its cause in its last event before it closes the socket
    if (type === "error") this.showError(event.error);
    else if (type === "session.updated") this.isReady = true;
    else if (type === "input_audio_buffer.speech_started") {
      this.isHearing = true;
      this.hush();
      this.run.panel.showError();
    } else if (type === "input_audio_buffer.speech_stopped") {
      this.isHearing = false;
      this.run.timeline.end();
      this.run.timeline = new Timeline({ id: this.run.model.id, stages: [] });
    } else if (type === "conversation.item.added") this.turns.set(item.id, { role: item.role, text: "" });
    else if (type === "conversation.item.input_audio_transcription.completed") this.change(id, { text: event.transcript });
    else if (type === "conversation.item.retrieved") this.change(item.id, { text: item.content[0].transcript ?? "", note: INTERRUPTED });
    else if (/^response\.output_(text|audio_transcript)\.delta$/.test(type)) this.change(id, { text: this.turns.get(id)?.text + event.delta });
    else if (type === "response.output_audio.delta") this.play(event);
    else if (type === "response.created") this.isAnswering = true;
    else if (type === "response.done") this.finish(event.response);
  }

  showStatus() {
    const answering = this.player?.playing ? "Speaking" : this.isAnswering && "Answering";
    if (this.isReady) this.run.setStatus(this.isHearing ? "Hearing you" : answering || "Listening");
  }
}

async function run(run, { model, instructions, voice, speed, language, temperature, tool_choice }) {
  let call, socket, timer;
  const { promise: ended, reject: fail } = Promise.withResolvers();
  ended.catch(() => {}); // it may fail before it is awaited
  run.signal.onabort = () => fail(run.signal.reason);
  const microphone = await listen({
    onaudio: (bytes) => call?.send("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...bytes)) }),
    onended: () => fail(new Error("The microphone was disconnected.")),
  });
  try {
    socket = await openSocket(`v1/realtime?model=${encodeURIComponent(model)}`);
    call = new Call(run, socket);
    const input = { format: { type: "audio/pcm", rate: microphone.rate }, transcription: { language } };
    const tools = tool_choice && { tools: [CLOCK], tool_choice, parallel_tool_calls: false };
    call.send("session.update", { session: { instructions, temperature, ...tools, audio: { input, output: { voice, speed } } } });
    socket.onmessage = ({ data }) => {
      try {
        call.receive(JSON.parse(data));
      } catch (error) {
        fail(error);
      }
    };
    socket.onclose = () => fail(call.lastError ?? connectionLost());
    timer = setInterval(() => call.showStatus(), 100);
    await ended;
  } finally {
    clearInterval(timer);
    microphone.close();
    socket?.close();
    call?.player?.context.close();
    if (call?.said.length) run.reveal(await run.keep({ title: call.said[0].text, turns: call.said }));
  }
}

export const talk = {
  id: "talk", title: "Talk", verb: "Start talking", isLive: true,
  offeredBy: (model, _, all) => model.text && all.some((each) => each.transcription),
  // A session uses the server's first recogniser and its first voice model.
  prepare(models, all) {
    const first = (task) => all.find((each) => each[task])?.[task];
    for (const model of models) model.talk = { ears: first("transcription"), voice: first("speech") };
  },
  controls({ text, talk: { ears, voice } }) {
    const voices = voice ? [...new Set([voice.defaults.voice, ...voice.voices])].filter(Boolean) : [];
    return [
      textField("Instructions", "instructions", "You are a voice assistant."),
      voices.length && { kind: "choice", name: "voice", label: "Voice", options: voices.map((name) => [name]) },
      voice && numberField("Speed", "speed", voice),
      languageField(ears),
      numberField("Temperature", "temperature", text),
      text.tool_choices?.length && {
        kind: "choice", name: "tool_choice", label: "Call a clock tool", wide: true,
        options: [[undefined, "Never"], ...text.tool_choices.map((choice) => [choice, TOOL_CHOICES[choice]])],
      },
      { kind: "note", name: "note", text: voice ? "Speak at any time to interrupt an answer." : "This server has no voice, so it answers in text." },
    ];
  },
  request: (settings) => settings,
  run,
  view: (entry) => el("div.spoken", {}, logOf(entry.turns)),
};
