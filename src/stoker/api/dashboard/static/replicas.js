import { h } from "./dom.js";
import { duration, now, value } from "./format.js";
import { badge, modelLink, table } from "./parts.js";

const nodeOf = (replica, model) =>
  replica.node ?? (model.spec.urls?.length ? "elsewhere" : "not placed");

/** Every replica of these models, node by node. */
export function replicaTable(models) {
  const rows = models
    .flatMap((model) =>
      model.replicas.map((replica) => ({
        ...replica,
        model: model.name,
        node: nodeOf(replica, model),
      })),
    )
    .sort((a, b) => a.node.localeCompare(b.node, "en", { numeric: true }));
  const firstOnNode = new Set(rows.filter((row, index) => row.node !== rows[index - 1]?.node));
  return table(
    rows,
    [
      ["Node", (row) => firstOnNode.has(row) && h("code", row.node)],
      ["Replica", (row) => [modelLink(row.model), h("small", row.id)]],
      ["State", (row) => [badge(row.state), h("small", row.detail)]],
      ["Release", (row) => row.release, "number"],
      ["Process", (row) => value(row.pid), "number"],
      ["In flight", (row) => row.in_flight, "number"],
      ["Age", (row) => duration(Math.max(1, Math.round(now() - row.created))), "number"],
    ],
    "No replica is running.",
  );
}
