import { admin, read } from "./api.js";
import { following, h, show } from "./dom.js";
import { field, options } from "./parts.js";

const MOST_CHARACTERS = 500_000;
const COLOURS = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function logsPage(root, name, refreshNow) {
  const model = h("select", { onchange: refreshNow });
  const note = h("p.faint");
  const box = h("pre.card.log", {
    tabindex: 0,
    role: "log",
    "aria-live": "off",
    "aria-label": "Engine output",
  });
  root.append(h("div.title", h("h1", "Logs"), note, field("Model", model)), box);
  let followed = {};

  function append({ replica, text }) {
    if (replica !== followed.replica)
      box.append(h("b", box.firstChild && "\n", `── ${replica} ──\n`));
    followed.replica = replica;
    box.append(text.replace(COLOURS, "").slice(-MOST_CHARACTERS));
    for (
      let excess = box.textContent.length - MOST_CHARACTERS;
      excess > 0;
      box.firstChild.remove()
    ) {
      excess -= box.firstChild.textContent.length;
    }
  }

  return async (models) => {
    show(
      model,
      options(
        models.map((each) => [each.name, each.name]),
        model.value || name,
      ),
    );
    if (!model.value) return show(note, "No model is deployed.");
    if (followed.name !== model.value) {
      followed = { name: model.value };
      box.replaceChildren();
    }
    try {
      const { chunks, cursor } = await read(admin("logs", followed.name), {
        cursor: followed.cursor,
      });
      followed.cursor = cursor;
      following(box, () => chunks.forEach(append));
      show(note, !box.firstChild && "No engine of this model has written anything here.");
    } catch (error) {
      show(note, error.message);
    }
  };
}
