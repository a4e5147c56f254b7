import { h } from "./dom.js";
import { duration, percent, short } from "./format.js";

const HEIGHT = 100;
const LEAST_SPAN = 60;

// `least` is the lowest that the axis may end at. A series is its field, its name and its tone.
// A plain one is only a figure, as its line would flatten the others.
const CHARTS = [
  {
    title: "Requests per second",
    format: short,
    least: 1,
    series: [
      ["requests", "all", "first"],
      ["errors", "failed", "error"],
    ],
  },
  {
    title: "Tokens per second",
    format: short,
    least: 10,
    series: [
      ["completion_tokens", "out", "first"],
      ["prompt_tokens", "in", "plain"],
    ],
  },
  {
    title: "Time to first token",
    format: duration,
    least: 0.05,
    series: [
      ["first_token_p50", "p50", "first"],
      ["first_token_p95", "p95", "second"],
    ],
  },
  {
    title: "Queue",
    format: short,
    least: 4,
    series: [
      ["queued", "waiting", "first"],
      ["running", "running", "second"],
    ],
  },
  {
    title: "Cache hits",
    format: percent,
    least: 1,
    series: [["cached", "of prompt tokens", "first"]],
  },
];

export const charts = (points) =>
  h(
    "div.charts",
    CHARTS.map((each) => chart(each, points)),
  );

function chart({ title, format, least, series }, points) {
  const lines = series.filter(([, , tone]) => tone !== "plain");
  const last = points.at(-1);
  const span = Math.max(LEAST_SPAN, last ? last.time - points[0].time : 0);
  const top = roundUp(
    Math.max(least, ...lines.flatMap(([name]) => points.map((point) => point[name]))),
  );
  const place = (point, name) => [
    (span - (last.time - point.time)).toFixed(1),
    (HEIGHT * (1 - point[name] / top)).toFixed(1),
  ];
  const drawn = lines.toReversed().map(([name, , tone]) => {
    const runs = unbroken(points, name).map((run) => run.map((point) => place(point, name)));
    const areas = runs.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`);
    return [
      h(`path.area.${tone}`, { d: areas.join("") }),
      h(`path.line.${tone}`, { d: runs.map((run) => `M${run.join("L")}h0`).join("") }),
    ];
  });
  const rules = [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${span}`).join("");
  const frame = {
    viewBox: `0 0 ${span} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  return h(
    "figure.card.chart",
    h("figcaption", title),
    h(
      "div.row",
      series.map(([name, text, tone]) =>
        h(`span.${tone}`, h("b", format(last?.[name])), h("small", text)),
      ),
    ),
    h("small", format(top)),
    h("svg", frame, h("path.rule", { d: rules }), drawn),
    h("small", h("span", `${duration(span)} ago`), h("span", "now")),
  );
}

/** The runs of points that have a value, so that a gap in the figures is a gap in the line. */
function unbroken(points, name) {
  const runs = [[]];
  for (const point of points) {
    if (point[name] == null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

function roundUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= number * 0.999);
}
