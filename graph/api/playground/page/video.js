// The Video tab. A video is generated as an asynchronous job, which the Stop button deletes.

import { call, failure, json } from "./api.js";
import { download, el, fill, pause } from "./dom.js";
import { number, size } from "./fields.js";

async function run({ path, body }, { output, signal, timeline, seedButton, setStatus }) {
  let job = await json(path, { body }); // never aborted, since only the reply has the id of the job to delete
  const bar = el("progress", { max: 100, ariaLabel: "Video" });
  const card = el("div.card.gallery", {}, el("figure", {}, el("div.frame"), el("figcaption", {}, bar)));
  fill(output, card).scrollIntoView({ block: "nearest" });
  try {
    while (job.status !== "completed") {
      if (job.status === "failed") throw failure(job.error);
      if (bar.value !== job.progress) timeline.mark("progress", `${job.progress}%`);
      bar.value = job.progress;
      setStatus(job.status === "queued" ? "Queued" : `${job.progress}% done`);
      await pause(300, signal);
      job = await json(`${path}/${job.id}`, { signal });
    }
    timeline.mark("progress", "100%");
    timeline.measured(job.stage_durations);
    const src = URL.createObjectURL(await (await call(`${path}/${job.id}/content`, { signal })).blob());
    const player = el("video", { src, controls: true, loop: true, muted: true, autoplay: true, playsInline: true, ariaLabel: body.prompt });
    fill(card.firstChild, el("div.frame", {}, player), el("figcaption", {}, seedButton(job.seed), download(src, "video.mp4"),
      el("p.hint", {}, `${job.size}, ${job.num_frames} frames at ${job.fps} a second`)));
  } catch (error) {
    card.remove();
    if (signal.aborted) await call(`${path}/${job.id}`, { method: "DELETE" });
    throw error;
  }
}

export const video = {
  id: "video", title: "Video", verb: "Generate", label: "Prompt", placeholder: "Describe a scene and how it moves",
  offeredBy: (model) => model.video,
  examples: () => ["a paper boat drifts down a stream", "clouds roll over a mountain ridge", "a cat stretches in the sun"],
  takes: () => ({ kinds: ["image", "video"], most: 1, purpose: "to start from, if you like" }),
  fields: ({ video: task }) => [
    size(task, "Automatic"),
    number("Frames", "num_frames", task),
    number("Frame rate", "fps", task),
    number("Steps", "num_inference_steps", task),
    number("Guidance", "guidance_scale", task),
  ],
  request(prompt, values, [source]) {
    const body = { prompt, ...values, input_reference: source };
    return { path: "v1/videos", body, plain: { path: "v1/videos/sync", body, save: "video.mp4" } };
  },
  run,
};
