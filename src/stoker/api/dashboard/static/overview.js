import { scaleButton, upgradeButton } from "./actions.js";
import { admin, read } from "./api.js";
import { batchTable, openBatches } from "./batches.js";
import { charts } from "./charts.js";
import { h, show } from "./dom.js";
import { eventTable } from "./events.js";
import { count, value } from "./format.js";
import { badge, card, modelLink, table } from "./parts.js";
import { notice, problems, readyReplicas } from "./problems.js";
import { replicaTable } from "./replicas.js";

export function overview(root) {
  return async (models) => {
    const [{ points }, { events }, batches] = await Promise.all([
      read(admin("traffic")),
      read(admin("events")),
      openBatches(),
    ]);
    const found = problems({ models, events, points, batches });
    const well = found.every(({ tone }) => tone === "busy");
    show(
      root,
      h(
        "section.stack",
        { "aria-label": "Status" },
        well && notice(allWell(models)),
        found.map(notice),
      ),
      charts(points),
      card("Models", modelTable(models)),
      h("div.stack", { hidden: !batches.length }, card("Batches under way", batchTable(batches))),
      h(
        "div.halves",
        card("Replicas by node", replicaTable(models)),
        card("Latest events", eventTable(events.slice(-5))),
      ),
    );
  };
}

function allWell(models) {
  if (!models.length)
    return {
      tone: "plain",
      title: "No model is deployed",
      advice: "Add one with `stoker deploy MODEL`.",
    };
  const serving = models.filter((model) => model.state === "ready");
  const replicas = serving.flatMap(readyReplicas);
  const advice = `Serving ${serving.length} of ${count(models.length, "model")}, with ${count(replicas.length, "replica")}.`;
  return { tone: "good", title: "Nothing needs attention", advice };
}

function modelTable(models) {
  const bounds = ({ min, max }) => (min === max ? "" : ` (${min}–${max})`);
  return table(
    models,
    [
      ["Model", (model) => [modelLink(model.name), h("small", model.spec.source)]],
      ["State", (model) => badge(model.state)],
      ["Engine", (model) => value(model.engine)],
      [
        "Release",
        (model) => [value(model.release), " ", h("code.faint", model.commit?.slice(0, 7))],
      ],
      [
        "Replicas",
        (model) => [
          `${readyReplicas(model).length}${model.rollout == null ? ` of ${model.wanted}` : ""}`,
          h("span.faint", bounds(model.spec.replicas)),
        ],
        "number",
      ],
      [
        "In flight",
        (model) => model.replicas.reduce((sum, replica) => sum + replica.in_flight, 0),
        "number",
      ],
      ["Queued", (model) => model.queued, "number"],
      ["Actions", (model) => h("div.row.end", scaleButton(model), upgradeButton(model)), "number"],
    ],
    "None yet.",
  );
}
