// The Picture and Edit tabs.

import { events, throwConnectionLost } from "./api.js";
import { button, bytesOf, download, el, fill } from "./dom.js";
import { number, size, textInput } from "./fields.js";

const SCENES = ["a lighthouse on a cliff at dawn, in watercolour", 'a bakery with a sign that says "Fresh Bread"', "a red fox asleep in the snow"];

function fields(task, usualSize) {
  return [
    size(task, usualSize),
    number("Steps", "num_inference_steps", task),
    number("Guidance", "guidance_scale", task, task.guidance_field),
    number("Pictures", "n", task),
    task.negative_prompt && textInput("Negative prompt", "negative_prompt"),
  ];
}

function request(path, body) {
  return {
    path,
    body: { ...body, stream: true, progress: true, partial_images: 3 },
    plain: { path, body: { ...body, response_format: "file" }, save: body.n > 1 ? "pictures.zip" : "picture.png" },
  };
}

async function run({ path, body }, { output, signal, timeline, seedButton, setStatus, sendToEdit }) {
  const figures = Array.from({ length: body.n ?? 1 }, () => el("figure", {}, el("div.frame"), el("figcaption", {}, el("progress"))));
  const gallery = el("div.card.gallery", {}, figures);
  try {
    for await (const event of events(path, body, signal)) {
      if (!gallery.isConnected) fill(output, gallery).scrollIntoView({ block: "nearest" });
      const [frame, caption] = figures[event.index].children;
      const sample = figures.length > 1 && event.index + 1;
      if (event.type.endsWith(".progress")) {
        timeline.progress(event, sample);
        // the one-step VAE decode, which also runs for each preview
        if (event.steps === 1 && caption.firstChild.max > 1) continue;
        Object.assign(caption.firstChild, { max: event.steps, value: event.step, ariaLabel: event.stage });
        setStatus(sample ? "Generating" : `In stage ${event.stage}`);
        continue;
      }
      const done = event.type.endsWith(".completed");
      // A browser renames a download whose name is taken, and a copied command would then read the older file.
      const name = `picture-${Date.now().toString(36)}${event.index}.png`;
      const file = new File([bytesOf(event.b64_json)], name, { type: "image/png" });
      const src = URL.createObjectURL(file);
      URL.revokeObjectURL(frame.firstChild?.src);
      fill(frame, el(done ? "img" : "img.preview", { src, alt: done ? body.prompt : "Preview" }));
      if (!done) continue;
      timeline.measured(event.metrics.stage_durations, sample);
      fill(caption, seedButton(event.seed, event.index), download(src, file.name), sendToEdit && button("Edit this", () => sendToEdit(file)),
        [event.notice, event.cot_output].map((text) => text && el("p.hint", {}, text)));
    }
    if (gallery.querySelector("progress")) throwConnectionLost();
  } finally {
    for (const figure of figures) if (figure.querySelector("progress")) figure.remove();
    if (!gallery.firstChild) gallery.remove();
  }
}

export const picture = {
  id: "picture", title: "Picture", verb: "Generate", label: "Prompt", placeholder: "Describe a picture, or pick an example",
  offeredBy: ({ images }) => images?.sources[0] === 0,
  // A model with a small vocabulary, such as the demo, quotes example prompts in its description.
  examples: ({ about }) => about?.match(/"[^"]+"/g)?.map((quoted) => quoted.slice(1, -1)) ?? SCENES,
  fields: ({ images }) => fields(images),
  request: (prompt, values) => request("v1/images/generations", { prompt, ...values }),
  run,
};

export const edit = {
  id: "edit", title: "Edit", verb: "Generate", label: "Change", placeholder: "Say what to change", needsFile: true,
  offeredBy: ({ images }) => images?.sources[1] > 0 && !images.edit_notice,
  examples: () => ["make it a snowy evening", "turn it into a pencil sketch", "replace the background with a beach"],
  takes: ({ images }) => ({ kinds: ["image"], most: images.sources[1], purpose: "to edit" }),
  fields: ({ images }) => fields({ ...images, defaults: { ...images.defaults, ...images.edit_defaults } }, "Automatic"),
  request: (prompt, values, files) => request("v1/images/edits", { prompt, ...values, image: files }),
  run,
};
