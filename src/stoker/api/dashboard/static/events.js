import { admin, read } from "./api.js";
import { h, show } from "./dom.js";
import { moment } from "./format.js";
import { badge, field, modelLink, options, table } from "./parts.js";

export function eventsPage(root, name, refreshNow) {
  const model = h("select", { onchange: refreshNow });
  const troubles = h("input", { type: "checkbox", onchange: refreshNow });
  const list = h("section.card");
  root.append(
    h(
      "div.title",
      h("h1", "Events"),
      h("label", troubles, "Only warnings and errors"),
      field("Model", model),
    ),
    list,
  );
  return async (models) => {
    show(
      model,
      options(
        [["", "All"], ...models.map((each) => [each.name, each.name])],
        model.length ? model.value : name,
      ),
    );
    const { events } = await read(admin("events"), { model: model.value, limit: 300 });
    show(list, eventTable(events.filter((event) => !troubles.checked || event.level !== "info")));
  };
}

/** Newest first. */
export function eventTable(events) {
  return table(
    events.toReversed(),
    [
      ["Time", (event) => h("span.faint", moment(event.time))],
      ["Model", (event) => event.model && modelLink(event.model)],
      [
        "Event",
        (event) => [event.level !== "info" && [badge(event.level), " "], event.message],
        "prose wide",
      ],
    ],
    "Nothing has happened.",
  );
}
