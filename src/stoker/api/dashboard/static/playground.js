import { eventsOf, request } from "./api.js";
import { following, h, show } from "./dom.js";
import { count, duration, short } from "./format.js";
import { field, options } from "./parts.js";

export function playground(root, name, _, leaving) {
  const model = h("select", { required: true });
  const system = h("textarea", { rows: 4 });
  const temperature = h("input", {
    type: "number",
    min: 0,
    max: 2,
    step: "any",
    value: 0.7,
    required: true,
  });
  const limit = h("input", { type: "number", min: 1, value: 256, required: true });
  const prompt = h("textarea", {
    rows: 3,
    required: true,
    "aria-label": "Message",
    placeholder: "Enter sends. Shift+Enter begins a new line.",
    onkeydown,
  });
  const turns = h("div.turns.stack", { tabindex: 0, role: "log", "aria-label": "Conversation" });
  const stop = h(
    "button",
    { type: "button", disabled: true, onclick: () => running?.abort() },
    "Stop",
  );
  const send = h("button.primary", "Send");
  const form = h(
    "form.playground",
    { onsubmit },
    h(
      "div.card.stack",
      turns,
      prompt,
      h("div.row.end", h("button.quiet", { type: "button", onclick: clear }, "Clear"), stop, send),
    ),
    h(
      "div.card.stack",
      field("Model", model),
      field("System prompt", system),
      field("Temperature", temperature),
      field("Most tokens", limit),
    ),
  );
  root.append(h("h1", "Playground"), form);
  leaving.addEventListener("abort", () => running?.abort());

  // By every name that can generate, whether it has a chat template.
  let chats = new Map();
  let history = [];
  let running = null;

  function onkeydown(event) {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  }

  function clear() {
    running?.abort();
    history = [];
    turns.replaceChildren();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return;
    const conversation = history;
    const asked = { role: "user", content: prompt.value };
    const preface = system.value ? [{ role: "system", content: system.value }] : [];
    const [path, input] = chats.get(model.value)
      ? ["v1/chat/completions", { messages: [...preface, ...conversation, asked] }]
      : ["v1/completions", { prompt: asked.content }];
    const body = {
      model: model.value,
      ...input,
      temperature: temperature.valueAsNumber,
      max_tokens: limit.valueAsNumber,
    };
    prompt.value = "";
    turns.append(h("div.turn.user", h("p", asked.content)));
    running = new AbortController();
    [send.disabled, stop.disabled] = [true, false];
    const content = await answer(turns, path, body, running.signal);
    if (content) conversation.push(asked, { role: "assistant", content });
    running = null;
    [send.disabled, stop.disabled] = [false, true];
  }

  return async (models) => {
    const able = models.filter((each) => ["generate", "unknown", null].includes(each.task));
    chats = new Map(
      able.flatMap((each) => [each, ...each.adapters].map((called) => [called.name, each.chats])),
    );
    const preferred = name || able.find((each) => each.state === "ready")?.name;
    show(
      model,
      options(
        [...chats.keys()].map((each) => [each, each]),
        model.value || preferred,
      ),
    );
  };
}

/** Stream one answer into the conversation, and give its text. */
async function answer(turns, path, body, signal) {
  const [reasoning, text, complaint, facts] = [
    h("p.faint"),
    h("p"),
    h("p.complaint"),
    h("small", "Waiting…"),
  ];
  const turn = h("div.turn.assistant", { "aria-busy": "true" }, reasoning, text, complaint, facts);
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  const began = performance.now();
  const elapsed = () => (performance.now() - began) / 1000;
  let first, tokens;
  try {
    const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
    const reply = await request(path, { method: "POST", body: streamed, signal });
    for await (const event of eventsOf(reply)) {
      const { delta = {}, text: completion } = event.choices?.[0] ?? {};
      first ??= elapsed();
      tokens = event.usage?.completion_tokens ?? tokens;
      following(turns, () => {
        reasoning.append(delta.reasoning ?? delta.reasoning_content ?? "");
        text.append(delta.content ?? completion ?? "");
        show(facts);
      });
    }
    const size = tokens ? `${count(tokens, "token")}, ${short(tokens / elapsed())} a second` : null;
    const marks = ["x-stoker-replica", "x-request-id"].map((header) => reply.headers.get(header));
    following(turns, () =>
      show(
        facts,
        [`First token in ${duration(first)}`, size, ...marks].filter(Boolean).join(" · "),
      ),
    );
  } catch (error) {
    show(facts, signal.aborted && "Stopped");
    show(complaint, !signal.aborted && error.message);
  }
  turn.removeAttribute("aria-busy");
  return text.textContent;
}
