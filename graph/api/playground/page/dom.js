// Builds elements. Strings become text nodes, so nothing is ever parsed as HTML.

export function el(kind, props = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = Object.assign(document.createElement(tag), props);
  if (classes.length) node.classList.add(...classes);
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter(Boolean));
  return node;
}

export const button = (label, onclick, props) => el("button", { type: "button", onclick, ...props }, label);
export const download = (href, name) => el("a.button", { href, download: name }, "Download");
export const seconds = (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toFixed(1)} s`);
export const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

export function pause(ms, signal) {
  return new Promise((resolve) => setTimeout(resolve, ms)).then(() => signal?.throwIfAborted());
}
