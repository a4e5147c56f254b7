import { rollBackButton, scaleButton, upgradeButton } from "./actions.js";
import { admin, read } from "./api.js";
import { openBatches } from "./batches.js";
import { charts } from "./charts.js";
import { h, show } from "./dom.js";
import { eventTable } from "./events.js";
import { moment, value } from "./format.js";
import { badge, card, pageOf, table } from "./parts.js";
import { notice, problems } from "./problems.js";
import { replicaTable } from "./replicas.js";
import { rolloutCards } from "./rollout.js";

export function modelPage(root, name) {
  return async (models) => {
    const model = models.find((each) => each.name === name);
    if (!model) return show(root, h("h1", `There is no model ${name}`));
    const [{ points }, { events }, { releases, rollouts }, batches] = await Promise.all([
      read(admin("traffic"), { model: name }),
      read(admin("events"), { model: name, limit: 10 }),
      read(admin("history", name)),
      openBatches(),
    ]);
    // The rollout has its own card here.
    const found = problems({ models: [model], events, points, batches }).filter(
      ({ tone }) => tone !== "busy" || model.rollout == null,
    );
    show(
      root,
      h(
        "div.title",
        h(
          "div.row",
          h("h1", name),
          badge(model.state),
          h("span.faint", [model.spec.source, model.engine].filter(Boolean).join(" on ")),
        ),
        h("a", { href: pageOf("logs", name) }, "Logs"),
        scaleButton(model),
        upgradeButton(model),
        rollBackButton(model, releases),
      ),
      h("section.stack", { "aria-label": "Status", hidden: !found.length }, found.map(notice)),
      charts(points),
      h("div.stack", { hidden: !rollouts.length }, rolloutCards(rollouts)),
      h(
        "div.halves",
        card("Replicas by node", replicaTable([model])),
        card(
          "Releases",
          releaseTable(releases),
          model.notes.map((note) => h("small", note)),
        ),
      ),
      card("Latest events", eventTable(events)),
      h("details.card", h("summary", "Spec"), h("pre", JSON.stringify(model.spec, null, 2))),
    );
  };
}

function releaseTable(releases) {
  return table(
    releases.toReversed(),
    [
      ["Release", (release) => release.id],
      ["Status", (release) => badge(release.status)],
      ["Engine", (release) => release.engine, "prose"],
      ["Commit", (release) => h("code", value(release.commit?.slice(0, 7)))],
      ["Made", (release) => moment(release.created), "number"],
    ],
    "None has been resolved yet.",
  );
}
