import { admin, read } from "./api.js";
import { h, show } from "./dom.js";
import { percent, whole } from "./format.js";
import { field, options, progress, table } from "./parts.js";

const PERIODS = [
  ["1", "Today (UTC)"],
  ["7", "7 days"],
  ["30", "30 days"],
  ["", "All time"],
];
const DAY = 86_400_000;

const tokens = (row) => row.prompt_tokens + row.completion_tokens;

export function usagePage(root, _, refreshNow) {
  const period = h("select", { onchange: refreshNow }, options(PERIODS, "7"));
  const ledger = h("section.card");
  root.append(h("div.title", h("h1", "Usage by key"), field("Period", period)), ledger);
  return async () => {
    const since =
      period.value && new Date(Date.now() - (period.value - 1) * DAY).toISOString().slice(0, 10);
    const { usage } = await read(admin("usage"), { since });
    const all = usage.reduce((sum, row) => sum + tokens(row), 0);
    show(
      ledger,
      table(
        usage.sort((a, b) => tokens(b) - tokens(a)),
        [
          ["Key", (row) => (row.key ? h("span.name", row.key) : h("span.faint", "no key"))],
          ["Model", (row) => row.model],
          ["Part of all tokens", (row) => progress(tokens(row), all, "Part of all tokens")],
          ["Requests", (row) => whole(row.requests), "number"],
          ["Tokens in", (row) => whole(row.prompt_tokens), "number"],
          [
            "Cached",
            (row) => percent(row.prompt_tokens ? row.cached_tokens / row.prompt_tokens : null),
            "number",
          ],
          ["Tokens out", (row) => whole(row.completion_tokens), "number"],
        ],
        "No requests in this period.",
      ),
    );
  };
}
