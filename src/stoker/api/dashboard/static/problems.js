// What is wrong, and what to do about it.

import { scaleButton } from "./actions.js";
import { h } from "./dom.js";
import { count, moment, now, percent } from "./format.js";
import { pageOf, progress } from "./parts.js";

const ORDER = ["error", "warning", "busy"];
// Seconds for which a mishap stays at the top after the model has recovered.
const LATELY = 600;

export const readyReplicas = (model) =>
  model.replicas.filter((replica) => replica.state === "ready");

/** The notices, worst first. */
export function problems({ models, events, points, batches }) {
  const found = [
    ...models.flatMap((model) => [
      troubleOf(model, points, batches) ?? mishapOf(model, events),
      rolloutOf(model),
      ...adaptersOf(model),
    ]),
    failing(points),
    ...batches.map(stalled),
  ].filter(Boolean);
  return found.sort((a, b) => ORDER.indexOf(a.tone) - ORDER.indexOf(b.tone));
}

export function notice({ tone, title, cause, step, advice, action }) {
  return h(
    `div.notice.${tone}`,
    h(
      "div",
      h("strong", title),
      cause && h("pre", cause),
      step &&
        h("p", step.text, step.total ? progress(step.done ?? 0, step.total, step.text) : null),
      advice &&
        h(
          "p",
          advice.split("`").map((text, index) => (index % 2 ? h("code", text) : text)),
        ),
    ),
    action,
  );
}

const logsOf = (model) => h("a", { href: pageOf("logs", model.name) }, "Read its logs");

function troubleOf(model, points, batches) {
  const { name, state, step, queued, wanted } = model;
  const ready = readyReplicas(model).length;
  const cause = model.failures || state === "failed" ? model.error : null;
  const waiting = queued
    ? `, and ${count(queued, "request")} ${queued === 1 ? "waits" : "wait"}`
    : "";
  if (state === "failed") {
    const place = model.error_param ? `\`${model.error_param}\` in its spec` : "its spec";
    const advice = model.permanent
      ? `Stoker will not try again. Correct ${place}, then deploy or apply it.`
      : "Stoker keeps trying, with longer and longer pauses. Remove the cause, or change its spec.";
    return { tone: "error", title: `${name} has failed`, cause, advice, action: logsOf(model) };
  }
  if (state === "preparing" || state === "starting") {
    const advice = "Requests wait for its first replica.";
    return {
      tone: "warning",
      title: `${name} is not serving yet${waiting}`,
      cause,
      step,
      advice,
      action: logsOf(model),
    };
  }
  if (state !== "ready") return null;
  if (ready < wanted && model.rollout == null) {
    const title = `${name} has ${ready} of ${count(wanted, "replica")} ready${waiting}`;
    return {
      tone: cause || queued ? "warning" : "busy",
      title,
      cause,
      step,
      action: logsOf(model),
    };
  }
  // A batch keeps the queue stocked on purpose. The charts' queue leaves its rows out.
  if (queued && (!batches.length || points.at(-1)?.queued)) {
    const advice = "Allow more replicas, or raise `max_concurrent` if its engines have room.";
    return {
      tone: "warning",
      title: `${name} is full${waiting}`,
      advice,
      action: scaleButton(model),
    };
  }
  return null;
}

function mishapOf({ name, created }, events) {
  const since = Math.max(created, now() - LATELY);
  const event = events.findLast(
    (each) => each.model === name && each.level !== "info" && each.time > since,
  );
  return (
    event && {
      tone: "warning",
      title: `${name} had a problem at ${moment(event.time)}`,
      cause: event.message,
      action: h("a", { href: pageOf("events", name) }, "See its events"),
    }
  );
}

function rolloutOf({ name, rollout }) {
  const action = h("a", { href: pageOf("models", name) }, "Follow the rollout");
  return rollout != null && { tone: "busy", title: `${name} is changing its release`, action };
}

function adaptersOf(model) {
  return model.adapters
    .filter((adapter) => Object.keys(adapter.errors).length)
    .map((adapter) => ({
      tone: adapter.replicas.length ? "warning" : "error",
      title: `The adapter ${adapter.name} of ${model.name} did not load`,
      cause: Object.values(adapter.errors)[0],
      advice: "Correct its source, or remove it.",
      action: logsOf(model),
    }));
}

function failing(points) {
  const last = points.at(-1);
  return (
    last?.errors > 0 && {
      tone: "error",
      title: `${percent(Math.max(0.01, last.errors / last.requests))} of requests are failing`,
      advice: "Each model's page shows its own failures, and its logs show why.",
    }
  );
}

function stalled(batch) {
  const action = h("a", { href: "#/batches" }, "See batches");
  return (
    batch.status === "in_progress" &&
    batch.waiting && {
      tone: "warning",
      title: `The batch ${batch.id} waits`,
      cause: batch.waiting,
      action,
    }
  );
}
