// The files that go with a request: picked, dropped or pasted.

import { button, el, fill } from "./dom.js";

const NAMES = { image: "a picture", video: "a video", audio: "a recording" };
const ENDINGS = { image: /\.(avif|tiff?|webp)$/i, video: /\.(mkv|mov|avi|ts)$/i, audio: /\.(flac|m4a|aiff?|opus)$/i };

export class Attachment {
  static async read(file, kind) {
    const reader = new FileReader();
    await new Promise((onload, fail) => {
      Object.assign(reader, { onload, onerror: () => fail(new Error(`${file.name} could not be read.`)) }).readAsDataURL(file);
    });
    return Object.assign(new Attachment(), { name: file.name, kind, data: reader.result, url: URL.createObjectURL(file) });
  }

  toJSON() {
    return this.data;
  }

  view() {
    if (this.kind === "image") return el("img.thumb", { src: this.url, alt: this.name });
    return el(`${this.kind}.thumb`, { src: this.url, ariaLabel: this.name, controls: this.kind === "audio" });
  }
}

export function attachmentList({ kinds, most, purpose }, megabytes, showError) {
  const list = el("ul");
  const accept = kinds.map((kind) => `${kind}/*`).join();
  const picker = el("input", { type: "file", accept, multiple: most > 1, hidden: true });
  const wanted = kinds.map((kind) => NAMES[kind]).join(" or ");
  const choose = button("Choose a file", () => picker.click());
  const node = el("div.tray", {}, list, el("p.hint", {}, `Drop or paste ${wanted} ${purpose}`), choose, picker);
  const self = { node, files: [], add, set };
  picker.onchange = () => add([...picker.files]).then(() => (picker.value = ""));

  function set(files) {
    self.files = files;
    const remove = (file) => (set(files.filter((other) => other !== file)), choose.focus());
    fill(list, files.map((file) => el("li", {}, file.view(), button("×", () => remove(file), { ariaLabel: `Remove ${file.name}` }))));
  }

  async function take(file) {
    const kind = kinds.find((each) => file.type.startsWith(`${each}/`) || ENDINGS[each].test(file.name));
    if (!kind) throw new Error(`${file.name} is not ${wanted}.`);
    if (file.size > megabytes * 2 ** 20 * 0.75) throw new Error(`${file.name} is over the limit of ${megabytes * 0.75} MiB.`);
    const read = await Attachment.read(file, kind);
    if (most > 1 && self.files.length >= most) throw new Error(`This model takes at most ${most} files.`);
    set(most > 1 ? [...self.files, read] : [read]);
  }

  async function add(files) {
    showError();
    for (const file of files) await take(file).catch(showError);
  }

  return self;
}
