import { cancelRolloutButton } from "./actions.js";
import { h } from "./dom.js";
import { count, duration, moment, now, percent, value } from "./format.js";
import { badge, progress, table } from "./parts.js";

const STAGES = ["prepare", "start", "check", "shift", "promote"];
const EARLIER = 10;

/** The latest rollout in full, and those before it folded. */
export function rolloutCards(rollouts) {
  const [latest, ...earlier] = rollouts.toReversed();
  if (!latest) return null;
  const heading = h(
    "div.title",
    h("h2", title(latest)),
    latest.ended == null && cancelRolloutButton(latest),
  );
  return [
    h("section.card.stack", { "aria-label": "Latest rollout" }, heading, report(latest)),
    earlier
      .slice(0, EARLIER)
      .map((each) => h("details.card", h("summary", title(each)), h("div.stack", report(each)))),
  ];
}

function title({ kind, check_only, id, state, old_release, new_release, created }) {
  const releases = new_release == null ? "" : `, from release ${old_release} to ${new_release}`;
  const what = check_only ? "Check" : kind === "upgrade" ? "Upgrade" : "Rollback";
  return [`${what} ${id}${releases} `, badge(state), " ", h("small", moment(created))];
}

function report(rollout) {
  const { step, share, packages } = rollout;
  return [
    h("ol.stages", stages(rollout)),
    step && h("p", step.text, step.total ? progress(step.done ?? 0, step.total, step.text) : null),
    rollout.ended == null &&
      share > 0 &&
      h(
        "p",
        `The new release has ${percent(share)} of the traffic.`,
        progress(share, 1, "Traffic"),
      ),
    rollout.reasons.map((reason) => h("p.complaint", reason)),
    rollout.overridden.map((verdict) => h("p.complaint", `Overridden by force: ${verdict}`)),
    rollout.notes.map((note) => h("p.faint", note)),
    differences(rollout.changes, "Change"),
    table(rollout.checks, [
      ["Check", (check) => check.name],
      ["Result", (check) => badge(check.result)],
      ["Detail", (check) => check.detail, "prose"],
    ]),
    packages.length > 0 &&
      h(
        "details",
        h("summary", `${count(packages.length, "package")} changed`),
        differences(packages, "Package"),
      ),
  ];
}

function stages(rollout) {
  const cutShort =
    rollout.state === "cancelled" ? ["warning", "stopped after"] : ["error", "failed after"];
  const begun = rollout.stages.map(({ stage, started, ended, failed, summary }) => {
    const [tone, word] = failed
      ? cutShort
      : ended == null
        ? ["busy", "running for"]
        : [stage === "undo" ? "warning" : "good", "done in"];
    return h(
      `li.${tone}`,
      h("h3", stage),
      h("small", `${word} ${duration((ended ?? now()) - started)}`),
      h("small", summary),
    );
  });
  const at = STAGES.indexOf(rollout.stage);
  const end = rollout.check_only ? STAGES.indexOf("check") + 1 : STAGES.length;
  const ahead = rollout.ended == null && at >= 0 ? STAGES.slice(at + 1, end) : [];
  return [begun, ahead.map((stage) => h("li.plain", h("h3", stage)))];
}

function differences(rows, heading) {
  return table(rows, [
    [heading, (row) => row.field],
    ["Before", (row) => h("pre", value(row.before))],
    ["After", (row) => h("pre", value(row.after)), "prose"],
  ]);
}
