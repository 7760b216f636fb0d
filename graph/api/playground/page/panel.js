// One tab: its form, the request that it runs, and the result. `mode` supplies what differs between tabs.

import { hasKey } from "./api.js";
import { asCurl, copy } from "./curl.js";
import { button, el, fill } from "./dom.js";
import { choice, exactSeed, seed, valuesOf } from "./fields.js";
import { attachmentList } from "./files.js";
import { trackRequest } from "./graph.js";
import { Timeline } from "./timeline.js";

export function panel(mode, models, megabytes, sendToEdit) {
  const prompt = el("textarea", { id: `${mode.id}-prompt`, rows: 2, required: true, placeholder: mode.placeholder });
  const [about, examples, attached, settings] = ["p.hint", "div.examples", "div", "div.settings"].map((kind) => el(kind));
  const [error, status] = [el("p.error", { role: "alert" }), el("p.status", { role: "status" })];
  const [output, shell] = [el("div.output"), el("div.shell")];
  const go = el("button.primary", {}, mode.verb);
  // ignores the second click of a double click on the submit button
  const stop = button("Stop", ({ detail }) => detail < 2 && running.abort(), { hidden: true });
  const picker = choice("Model", "", models.map(({ id }) => [id]));
  const form = el("form.card", { onsubmit },
    el("div.heading", {}, el("label", { htmlFor: prompt.id }, mode.label), models.length > 1 ? picker : el("code", {}, models[0].id)),
    prompt, examples, attached, settings,
    el("div.actions", {}, go, stop, button("Copy as curl", showCurl), status), error, shell, about);
  const node = el(`section.${mode.id}`, { id: `${mode.id}-panel`, role: "tabpanel", ariaLabel: mode.title },
    mode.isChat ? [output, form] : [form, output]);
  let model, files, running, last;
  const self = { node, showError, stop: () => running?.abort(), get files() { return files; } };

  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    form.requestSubmit();
  };
  (picker.onchange = async () => {
    model = models[picker.lastChild.selectedIndex];
    const takes = mode.takes?.(model);
    const kept = files?.files.filter(({ kind }) => takes?.kinds.includes(kind)) ?? [];
    files = takes && attachmentList(takes, megabytes, showError);
    files?.set(kept);
    fill(attached, files?.node);
    fill(about, model.about);
    fill(examples, mode.examples(model).map((text) => button(text, () => ((prompt.value = text), prompt.focus()))));
    fill(settings, await mode.fields(model), seed());
  })().catch(showError);

  function showError(failure) {
    fill(error, failure?.message);
    for (const input of settings.querySelectorAll("[name]")) input.ariaInvalid = input.name === failure?.param;
  }

  function request() {
    if (files?.files.length === 0 && mode.needsFile) throw new Error("Add a picture to edit first.");
    return mode.request(prompt.value, { model: model.id, ...valuesOf(settings) }, files?.files ?? []);
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return;
    const { signal } = (running = new AbortController());
    let timeline;
    setBusy(true);
    showError();
    fill(shell);
    try {
      const sent = (last = request());
      timeline = new Timeline(model.stages);
      fill(status, "Waiting for the server");
      const seedButton = (serverSeed, index = 0) => {
        const digits = String(BigInt((sent.seed ??= sent.body.seed ?? serverSeed - index)) + BigInt(index));
        return button(`Reuse seed ${digits}`, () => Object.assign(form.elements.seed, { value: digits }).focus());
      };
      const clear = () => ((prompt.value = ""), files?.set([]));
      const setStatus = (text) => status.textContent === text || fill(status, text);
      await mode.run(sent, { model, output, signal, timeline, seedButton, setStatus, clear, sendToEdit });
      fill(status, "Done");
    } catch (failure) {
      fill(status, signal.aborted && "Stopped");
      if (!signal.aborted) showError(failure);
      running.abort();
    }
    timeline?.end();
    running = undefined;
    setBusy(false);
  }

  function setBusy(busy) {
    const focused = [go, stop].includes(document.activeElement);
    [go.hidden, stop.hidden, output.ariaBusy] = [busy, !busy, busy];
    if (focused) (busy ? stop : go).focus();
    trackRequest(busy);
  }

  // If the form has not changed since it was sent, the command includes the seed of the result that is shown.
  async function showCurl() {
    const answered = mode.isChat && last && !prompt.value;
    if (!answered && !form.reportValidity()) return;
    try {
      const { plain, body } = answered ? last : request();
      const same = last?.seed !== undefined && JSON.stringify(body) === JSON.stringify(last.body);
      const curl = asCurl({ ...plain, body: { ...plain.body, ...(same && { seed: exactSeed(last.seed) }) } });
      const [code, note] = [el("pre", { tabIndex: 0 }, curl.command), el("p.hint", { role: "status" })];
      fill(shell, code, note);
      fill(note, (await copy(code)) ? "Copied. " : "Select the command and copy it. ",
        curl.files.length && `Run it in the folder that holds ${curl.files.join(", ")}. `,
        hasKey() && "Set STAGEGRAPH_API_KEY to your key first.");
    } catch (failure) {
      showError(failure);
    }
  }

  return self;
}
