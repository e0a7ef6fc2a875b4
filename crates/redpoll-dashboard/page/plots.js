// Pooled metrics as their plots: a ROC curve, a confusion matrix, a histogram, a survival curve, and counts.

import { digitsFor, number } from "./format.js";
import { html } from "./html.js";

/** The drawing's size, and the area inside its axes. */
const [WIDTH, HEIGHT] = [300, 200];
const AREA = { left: 48, right: 288, top: 10, bottom: 164 };
/** Beyond these, a matrix or a list of counts shows its first part, and says so. */
const MOST_CLASSES = 30;
const MOST_LABELS = 20;

/** @typedef {{title: string, from: number, to: number}} Axis */

/**
 * Two axes, and within them the `paths`, each a class and its points.
 * @type {(props: {x: Axis, y: Axis, paths: [string, number[][]][]}) => any}
 */
function Drawing({ x, y, paths }) {
  const share = ({ from, to }, value) => (value - from) / (to - from || 1);
  const left = (value) => AREA.left + share(x, value) * (AREA.right - AREA.left);
  const top = (value) => AREA.bottom - share(y, value) * (AREA.bottom - AREA.top);
  const ticks = ({ from, to }, draw) => {
    const values = [from, (from + to) / 2, to];
    return values.map((value) => draw(value, number(value, digitsFor(values))));
  };
  const xTick = (value, text) =>
    html`<text x=${left(value)} y=${AREA.bottom + 14} text-anchor="middle">${text}</text>`;
  const yTick = (value, text) => html`
    <line x1=${AREA.left} x2=${AREA.right} y1=${top(value)} y2=${top(value)} />
    <text x=${AREA.left - 5} y=${top(value) + 4} text-anchor="end">${text}</text>`;
  const path = ([kind, points]) =>
    html`<polyline class=${kind} points=${points.map(([a, b]) => `${left(a).toFixed(2)},${top(b).toFixed(2)}`).join(" ")} />`;
  return html`<svg viewBox="0 0 ${WIDTH} ${HEIGHT}" role="img" aria-label="${y.title} by ${x.title}">
    ${ticks(x, xTick)}${ticks(y, yTick)}${paths.map(path)}
    <text x=${(AREA.left + AREA.right) / 2} y=${HEIGHT - 6} text-anchor="middle">${x.title}</text>
    <text transform="translate(10 ${(AREA.top + AREA.bottom) / 2}) rotate(-90)" text-anchor="middle">${y.title}</text>
  </svg>`;
}

/** @type {(title: string) => Axis} */
const shares = (title) => ({ title, from: 0, to: 1 });

/** @type {(values: number[]) => number} */
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

/** @type {(parts: Record<string, number>) => string[]} */
const countsAboveZero = (parts) =>
  Object.entries(parts)
    .filter(([, count]) => count > 0)
    .map(([name, count]) => `${count} ${name}`);

// Each kind gives its captions and its picture. In a summary, null stands for NaN or an infinity.

function roc({ area, curve: [falseRates, trueRates] }) {
  if (area == null) return [["It needs both positives and negatives."]];
  const chance = ["chance", [0, 1].map((rate) => [rate, rate])];
  const paths = [chance, ["curve", falseRates.map((rate, index) => [rate, trueRates[index]])]];
  return [
    [`AUC ${number(area)}`],
    html`<${Drawing} x=${shares("false positive rate")} y=${shares("true positive rate")} paths=${paths} />`,
  ];
}

function survival({ median, edges, curve }) {
  if (curve[0] == null) return [["It has no times."]];
  const step = (edge, index) =>
    edge == null ? [] : [curve[index - 1] ?? 1, curve[index]].map((share) => [edge, share]);
  const x = { title: "time", from: Math.min(edges[0] ?? 0, 0), to: largest(edges) };
  const paths = [["curve", [[x.from, 1], ...edges.flatMap(step)]]];
  return [
    [median == null ? "the median is not reached" : `median ${number(median)}`],
    html`<${Drawing} x=${x} y=${shares("share without the event")} paths=${paths} />`,
  ];
}

function histogram({ median, edges, counts, below, above, missing }) {
  const bins = counts.map((count, index) => ({ count, from: edges[index], to: edges[index + 1] }));
  // A bin that reaches to an infinity can't be drawn, so it counts as outside.
  const outside = (open, closed) =>
    bins.find((bin) => bin[open] == null && bin[closed] != null)?.count ?? 0;
  const drawn = bins.filter(({ from, to }) => from != null && to != null);
  const captions = [
    `median ${median == null ? "unknown" : number(median)}`,
    ...countsAboveZero({
      below: below + outside("from", "to"),
      above: above + outside("to", "from"),
      missing,
    }),
  ];
  if (!drawn.length) return [captions];
  const outline = ({ count, from, to }) =>
    [from, from, to, to].map((edge, corner) => [edge, corner % 3 ? count : 0]);
  const x = { title: "value", from: drawn[0].from, to: drawn.at(-1).to };
  const y = {
    title: "count",
    from: 0,
    to: 2 * Math.ceil(largest(drawn.map(({ count }) => count)) / 2) || 2,
  };
  return [captions, html`<${Drawing} x=${x} y=${y} paths=${[["bins", drawn.flatMap(outline)]]} />`];
}

function confusion({ accuracy, classes, matrix }) {
  const first = (items) => items.slice(0, MOST_CLASSES);
  const row = (counts, index) => {
    const total = counts.reduce((a, b) => a + b, 0) || 1;
    const cell = (count) =>
      html`<td style=${{ background: `color-mix(in srgb, var(--train) ${(60 * count) / total}%, transparent)` }}>${count}</td>`;
    return html`<tr><th>${classes[index]}</th>${first(counts).map(cell)}</tr>`;
  };
  const table = html`<div class="scroll"><table class="matrix">
    <tr><th>true ↓ predicted →</th>${first(classes).map((name) => html`<th>${name}</th>`)}</tr>
    ${first(matrix).map(row)}
  </table></div>`;
  const cut =
    classes.length > MOST_CLASSES ? [`the first ${MOST_CLASSES} of ${classes.length} classes`] : [];
  return [[`accuracy ${number(accuracy)}`, ...cut], table];
}

function labelCounts({ counts, missing }) {
  const entries = Object.entries(counts).sort((a, b) => b[1] - a[1]);
  const row = ([label, count]) =>
    html`<tr><th>${label}</th><td><meter max=${entries[0][1]} value=${count} /></td><td>${count}</td></tr>`;
  const captions = countsAboveZero({ "rarer labels": entries.length - MOST_LABELS, missing });
  return [captions, html`<table>${entries.slice(0, MOST_LABELS).map(row)}</table>`];
}

const KINDS = {
  AUC: roc,
  Survival: survival,
  Histogram: histogram,
  Confusion: confusion,
  Counts: labelCounts,
};

/** A plot that is from an earlier round than `round` says so. @type {(props: {plots: object[], round: number}) => any} */
export function Plots({ plots, round }) {
  const plot = ({ name, kind, summary, round: own }) => {
    const [captions, picture] = KINDS[kind](summary);
    return html`<div key=${name} class="plot" data-title=${name}>
      <h3>${name}</h3>
      <p class="quiet">${[...(own === round ? [] : [`from round ${own}`]), ...captions].join(" · ")}</p>
      ${picture}
    </div>`;
  };
  return plots.length > 0 && html`<div id="plots" class="grid">${plots.map(plot)}</div>`;
}
