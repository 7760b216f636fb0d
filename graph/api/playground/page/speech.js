// The Speech tab. With word timestamps, each sentence plays as soon as its timestamps arrive.

import { events, json, throwConnectionLost } from "./api.js";
import { bytesOf, download, el, fill, pause } from "./dom.js";
import { choice, number, toggle, textInput } from "./fields.js";
import { Player, RATE } from "./player.js";

function transcript(text) {
  let rest = new Text(text);
  const timed = [];
  return {
    node: el("p.script", { dir: "auto" }, rest),
    add({ word, start_ms, end_ms }) {
      const at = rest.data.indexOf(word);
      if (at < 0) return; // the input has markup inside this word
      const found = rest.splitText(at);
      rest = found.splitText(word.length);
      timed.push({ node: el("span", {}, word), start: start_ms / 1000, end: end_ms / 1000 });
      found.replaceWith(timed.at(-1).node);
    },
    highlight(time) {
      const now = timed.findLast(({ start }) => start <= time);
      for (const word of timed) {
        const state = word === now && time < word.end + 0.3 ? "lit" : word.start <= time ? "said" : "";
        if (word.node.className !== state) word.node.className = state;
      }
    },
  };
}

async function run({ path, body }, { output, signal, timeline, seedButton, setStatus }) {
  const [player, text, controls] = [new Player(), transcript(body.input), el("div.actions")];
  const card = el("div.card", {}, text.node, controls);
  let timer = setInterval(() => text.highlight(player.time), 25);
  let done;
  output.querySelector("audio")?.pause();
  try {
    for await (const event of events(path, body, signal)) {
      if (!card.isConnected) fill(output, card).scrollIntoView({ block: "nearest" });
      if (event.audio) {
        player.add(bytesOf(event.audio));
        timeline.mark("code2wav");
      } else if (event.words) {
        event.words.forEach(text.add);
        timeline.mark("aligner");
      } else if (event.metrics) done = event;
      if (!event.audio || !body.word_timestamps) player.play();
      if (player.length) setStatus("Speaking");
    }
    if (!done) throwConnectionLost();
    timeline.measured(done.metrics.stage_durations);
    timeline.end();
    while (player.playing) await pause(50, signal);
  } finally {
    clearInterval(timer);
    player.context.close();
    text.highlight(Infinity);
    if (done) {
      const src = URL.createObjectURL(player.wav());
      const follow = () => text.highlight(audio.ended ? Infinity : audio.currentTime);
      const [onplay, onpause] = [() => (timer = setInterval(follow, 25)), () => clearInterval(timer)];
      const audio = el("audio", { src, controls: true, onplay, onpause, onseeked: follow, onended: follow });
      fill(controls, audio, seedButton(done.seed), download(src, "speech.wav"),
        done.truncated && el("p.hint", {}, "The model cut a passage short."));
    }
  }
}

export const speech = {
  id: "speech", title: "Speech", verb: "Speak", label: "Text", placeholder: "Write something to say, or pick an example",
  offeredBy: (model) => model.speech,
  examples: ({ speech: task }) => [
    `Hello! ${task.word_times ? "Each word lights up as I say it. " : ""}The next sentence is made while you listen.`,
    "In 1863, a ticket cost $3.50.",
    "She sells sea shells by the shore.",
  ],
  takes: ({ speech: task }) => (task.clones ? { kinds: ["audio"], most: 1, purpose: "of the voice to clone" } : undefined),
  async fields({ id, speech: task }) {
    const { voices } = task.clones ? await json(`v1/audio/voices?model=${encodeURIComponent(id)}`) : task;
    return [
      voices.length && choice("Voice", "voice", voices.map((name) => [name])),
      number("Speed", "speed", task),
      task.instructions && textInput("How to speak", "instructions"),
      task.clones && textInput("Words of the recording", "ref_text"),
      task.word_times && toggle("Light each word", "word_timestamps"),
    ];
  },
  request(input, { word_timestamps, ...values }, [ref_audio]) {
    const [path, body] = ["v1/audio/speech", { input, ...values, ref_audio }];
    const streamed = { word_timestamps, stream_format: "sse", response_format: "pcm", sample_rate: RATE };
    return { path, body: { ...body, ...streamed }, plain: { path, body, save: "speech.wav" } };
  },
  run,
};
