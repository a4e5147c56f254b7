// The pieces that pages are made of.

import { h } from "./dom.js";

const TONES = {
  good: ["ready", "promoted", "passed", "completed", "current"],
  busy: [
    "preparing",
    "starting",
    "running",
    "validating",
    "in_progress",
    "finalizing",
    "candidate",
  ],
  warning: ["warning", "draining", "stopping", "deleting", "cancelling", "expired"],
  error: ["error", "failed", "rejected"],
};

export function badge(state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "plain";
  return h(`span.badge.${tone}`, state.replace("_", " "));
}

export const card = (title, ...children) => h("section.card.stack", h("h2", title), children);
export const field = (text, control, hint) => h("label", text, control, hint && h("small", hint));
export const pageOf = (page, name) => `#/${page}/${encodeURIComponent(name)}`;
export const modelLink = (name) => h("a.name", { href: pageOf("models", name) }, name);
export const progress = (value, max, label) =>
  h("progress", { value, max: max || 1, "aria-label": label });

/** Each column is its heading, a function from a row to its cell, and perhaps a class. */
export function table(rows, columns, empty) {
  if (!rows.length) return empty && h("p.faint", empty);
  const headings = columns.map(([heading, , kind]) =>
    h("th", { scope: "col", class: kind }, heading),
  );
  const cells = (row) => columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  return h(
    "div.scroll",
    h(
      "table",
      h("thead", h("tr", headings)),
      h(
        "tbody",
        rows.map((row) => h("tr", cells(row))),
      ),
    ),
  );
}

/** Each choice is its value and its text. */
export function options(choices, chosen) {
  return choices.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
}
