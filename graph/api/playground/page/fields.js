// The form's inputs for request fields. An empty input shows its default and is not sent.

import { el } from "./dom.js";

const INTEGER_FIELDS = ["n", "num_inference_steps", "num_frames", "max_tokens"];
const ASPECT_RATIOS = [[1, 1], [4, 3], [3, 4], [16, 9], [9, 16]];

export function number(label, name, { limits, defaults }, sentAs = name) {
  const [min, max] = limits[name].map((end) => end ?? "");
  const props = { type: "number", name: sentAs, min, max, step: INTEGER_FIELDS.includes(name) ? 1 : "any" };
  return el("label", {}, label, el("input", { ...props, placeholder: defaults[name] ?? "auto" }));
}

export function choice(label, name, options) {
  return el("label", {}, label, el("select", { name }, options.map(([value, text = value]) => el("option", { value }, text))));
}

export const textInput = (label, name) => el("label.wide", {}, label, el("input", { name }));
export const toggle = (label, name) => el("label.toggle", {}, el("input", { type: "checkbox", name, checked: true }), label);

export function seed() {
  const props = { name: "seed", placeholder: "random", pattern: "-?[0-9]{1,19}", title: "A whole number", autocomplete: "off" };
  return el("label", {}, "Seed", el("input", props));
}

export function size({ size: [width, height], sides: [least, most], grid, trained_sizes }, usual = `${width} × ${height}`) {
  const shaped = (scale) => ASPECT_RATIOS.map(([across, down]) => {
    const unit = Math.min(scale * Math.sqrt((width * height) / (across * down)), most / Math.max(across, down));
    return [across, down].map((side) => Math.max(least, Math.round((side * unit) / grid) * grid));
  });
  const names = new Set((trained_sizes.length ? trained_sizes : [...shaped(1), ...shaped(0.5)]).map((each) => each.join("x")));
  const options = [...names].map((name) => [name, name.replace("x", " × ")]).filter(([, text]) => text !== usual);
  return choice("Size", "size", [["", usual], ...options]);
}

// A seed that is too large for a JavaScript number stays a string.
export const exactSeed = (digits) => (Number.isSafeInteger(Number(digits)) ? Number(digits) : digits);

export function valuesOf(settings) {
  const read = ({ type, name, value, checked }) =>
    type === "checkbox" ? checked : type === "number" ? Number(value) : name === "seed" ? exactSeed(value) : value;
  const given = [...settings.querySelectorAll("[name]")].filter((input) => input.value !== "");
  return Object.fromEntries(given.map((input) => [input.name, read(input)]));
}
