import { cancelBatchButton } from "./actions.js";
import { read } from "./api.js";
import { h, show } from "./dom.js";
import { duration, moment, now, short, value, whole } from "./format.js";
import { badge, progress, table } from "./parts.js";

const CANCELLABLE = ["validating", "in_progress"];
const OPEN = [...CANCELLABLE, "finalizing", "cancelling"];

const latest = () => read("v1/batches", { limit: 100 });
export const openBatches = async () =>
  (await latest()).data.filter((batch) => OPEN.includes(batch.status));

export function batchesPage(root) {
  return async () => {
    const { data, has_more } = await latest();
    show(
      root,
      h("h1", "Batches"),
      h("section.card", batchTable(data)),
      has_more && h("small", "These are the latest 100. GET /v1/batches pages through the rest."),
    );
  };
}

export function batchTable(batches) {
  return table(
    batches,
    [
      [
        "Batch",
        (batch) => [
          h("code", batch.id),
          h("small", `${value(batch.model)} · ${moment(batch.created_at)}`),
        ],
      ],
      ["State", (batch) => badge(batch.status)],
      ["Progress", advance, "prose"],
      ["Failed", (batch) => whole(batch.request_counts.failed), "number"],
      ["Tokens", (batch) => short(batch.usage.total_tokens), "number"],
      [
        "Actions",
        (batch) => CANCELLABLE.includes(batch.status) && cancelBatchButton(batch),
        "number",
      ],
    ],
    "None yet. Begin one with: stoker batch run INPUT -o OUTPUT",
  );
}

function advance(batch) {
  const { total, completed, failed } = batch.request_counts;
  const done = completed + failed;
  const timed = batch.status === "in_progress" && done > 0 && !batch.waiting;
  const left =
    timed && duration(Math.max(1, ((now() - batch.in_progress_at) * (total - done)) / done));
  return [
    progress(done, total, `Progress of ${batch.id}`),
    h("small", `${whole(done)} of ${whole(total)} rows`, left && `, about ${left} left`),
    batch.waiting && h("small", batch.waiting),
    batch.errors?.data
      .slice(0, 3)
      .map(({ line, message }) => h("p.complaint", line && `Line ${line}: `, message)),
  ];
}
