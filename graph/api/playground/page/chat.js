// The Chat tab. A message joins the history only once its answer begins, so a rejected message stays in the form.

import { events, throwConnectionLost } from "./api.js";
import { button, el, fill } from "./dom.js";
import { number } from "./fields.js";

const log = el("div.log", { role: "log", ariaLabel: "Conversation", tabIndex: 0 });
let history = [];

async function run({ path, body, question }, { output, signal, timeline, seedButton, setStatus, clear }) {
  const answer = { role: "assistant", content: "" };
  const bubble = el("div.assistant", { dir: "auto" });
  const restart = button("New chat", () => ((history = []), fill(log), fill(output)), { disabled: true });
  let done;
  try {
    for await (const { choices: [choice], seed, usage, metrics } of events(path, body, signal)) {
      if (!bubble.isConnected) {
        history = [...body.messages, answer];
        log.append(el("div.user", { dir: "auto" }, ...question), bubble);
        fill(output, el("div.card", {}, log, el("div.actions", {}, seedButton(seed), restart))).scrollIntoView({ block: "nearest" });
        log.scrollTop = log.scrollHeight;
        clear();
        setStatus("Answering");
      }
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      if (choice?.delta.content) {
        bubble.textContent = answer.content += choice.delta.content;
        timeline.mark("text");
      }
      if (choice?.finish_reason === "length") bubble.append(el("p.hint", {}, "Cut off at the limit of tokens."));
      if (following) log.scrollTop = log.scrollHeight;
      if (metrics) {
        timeline.mark("text", `${usage.completion_tokens} tok`);
        timeline.measured((done = metrics).stage_durations);
      }
    }
    if (!done) throwConnectionLost();
  } finally {
    restart.disabled = false;
  }
}

export const chat = {
  id: "chat", title: "Chat", verb: "Send", label: "Message", placeholder: "Ask something", isChat: true,
  offeredBy: (model) => model.text,
  examples: ({ text }) => [
    ...(text.pictures ? ["What is in this picture?"] : []),
    ...(text.videos ? ["What moves in this video?"] : []),
    "Why is the sky blue?",
    "Write a short poem about the sea.",
  ],
  takes({ text: { pictures, videos } }) {
    if (pictures) return { kinds: videos ? ["image", "video"] : ["image"], most: pictures + videos, purpose: "to ask about" };
  },
  fields: ({ text }) => [number("Temperature", "temperature", text), number("Max tokens", "max_tokens", text)],
  request(text, values, files) {
    const parts = files.map((file) => ({ type: `${file.kind}_url`, [`${file.kind}_url`]: { url: file } }));
    const turn = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
    const [path, body] = ["v1/chat/completions", { ...values, messages: [...history, turn] }];
    const question = [files.length && el("div", {}, files.map((file) => file.view())), text];
    return { path, body: { ...body, stream: true, stream_options: { include_usage: true } }, plain: { path, body }, question };
  },
  run,
};
