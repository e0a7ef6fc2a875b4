// A chart for each metric, with a line for each run.

import { $, ask, byName, colour, element, number } from "./common.js";

const HEIGHT = 170;
const COUNTS = { seconds: "seconds a round", clients: "clients combined", failures: "failures", epsilon: "epsilon spent" };

/** What has been fetched of each run, and how far the list said that it had come. */
const fetched = new Map();
/** Each chart's box, its lines and its plot, by its title. */
const charts = new Map();
let latest = { runs: [] };
let drawn = "";

/** Adds the rounds that have come since. @type {(run: object) => Promise<void>} */
async function catchUp(run) {
  const old = fetched.get(run.name);
  if (old?.stamp === run.stamp) return;
  const more = await ask("curves", { run: run.name, after: old?.rounds.at(-1) ?? "" });
  if (fetched.get(run.name) !== old) return;
  if (old && old.began !== more.began) {
    fetched.delete(run.name);
    return catchUp(run);
  }
  const counts = Object.entries(more.counts).map(([name, values]) => [COUNTS[name], values]);
  const [added, columns] = [new Map([...Object.entries(more.metrics), ...counts]), new Map()];
  const gaps = (rounds) => Array(rounds?.length ?? 0).fill(null);
  for (const name of new Set([...(old?.columns.keys() ?? []), ...added.keys()])) {
    columns.set(name, (old?.columns.get(name) ?? gaps(old?.rounds)).concat(added.get(name) ?? gaps(more.rounds)));
  }
  fetched.set(run.name, { began: more.began, stamp: run.stamp, rounds: (old?.rounds ?? []).concat(more.rounds), columns });
}

/** @type {(title: string, box: HTMLElement, names: string[], data: number[][]) => uPlot} */
function plot(title, box, names, data) {
  const rule = { stroke: colour("rule"), width: 1 };
  const axis = { stroke: colour("quiet"), grid: rule, ticks: { show: false }, font: "11px system-ui, sans-serif" };
  const wholes = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));
  const isCount = Object.values(COUNTS).includes(title);
  const isLogarithmic = $("logarithmic").checked && !isCount;
  const lastOf = (self, line) => self.data[line].findLast((value) => value != null);
  const value = (self, at, line, place) => number(place == null ? lastOf(self, line) : at);
  const fromZero = (_, least, most) => [0, most * 1.1 || 1];
  const line = (name) => ({ label: name, stroke: latest.colourOf(name), width: 1.75, spanGaps: true, value });
  const options = {
    width: box.clientWidth,
    height: HEIGHT,
    scales: {
      x: { time: false, range: (_, least, most) => (least === most ? [least - 1, most + 1] : [least, most]) },
      y: isCount ? { range: fromZero } : { distr: isLogarithmic ? 3 : 1 },
    },
    axes: [
      { ...axis, size: 24, incrs: wholes },
      { ...axis, size: 54, values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : number(tick))), ...(isCount && ![COUNTS.seconds, COUNTS.epsilon].includes(title) && { incrs: wholes }) },
    ],
    series: [{ label: "round", value }, ...names.map(line)],
    cursor: { y: false },
  };
  const made = new uPlot(options, data, box);
  made.over.onclick = () => made.cursor.idx != null && latest.onRound(made.data[0][made.cursor.idx]);
  return made;
}

/** The range of rounds that is shown, unless that is all of them. @type {(plot: uPlot) => ?{min: number, max: number}} */
function zoomOf({ scales: { x: { min, max } }, data: [rounds] }) {
  return min != null && (min > rounds[0] || max < rounds.at(-1)) ? { min, max } : null;
}

/** @type {(title: string) => void} */
function draw(title) {
  const chart = charts.get(title);
  if (!chart?.isVisible || !chart.isStale) return;
  const names = latest.runs.map((run) => run.name).filter((name) => fetched.get(name)?.columns.has(title));
  // uPlot can't draw an axis beyond these bounds, and a client can send any number.
  const least = $("logarithmic").checked && !Object.values(COUNTS).includes(title) ? 1e-20 : -1e30;
  const inRange = (value) => (value != null && value > least && value < 1e30 ? value : null);
  const data = uPlot.join(names.map((name) => [fetched.get(name).rounds, fetched.get(name).columns.get(title).map(inRange)]));
  const lines = JSON.stringify(names.map((name) => [name, latest.colourOf(name)]));
  const zoom = chart.plot && zoomOf(chart.plot);
  if (chart.lines !== lines) {
    chart.plot?.destroy();
    Object.assign(chart, { lines, plot: plot(title, chart.box, names, data) });
  }
  // The axes follow the data, unless the user has zoomed in on rounds that are still there.
  chart.plot.batch(() => {
    chart.plot.setData(data);
    if (zoom && zoom.min < data[0].at(-1) && zoom.max > data[0][0]) chart.plot.setScale("x", zoom);
  });
  chart.isStale = false;
}

// Only the charts in sight are drawn, since there can be hundreds.
const sight = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries.filter(({ target }) => charts.has(target.dataset.title))) {
      charts.get(target.dataset.title).isVisible = isIntersecting;
      draw(target.dataset.title);
    }
  },
  { rootMargin: "600px" },
);

function drawAll() {
  const all = new Set(latest.runs.flatMap((run) => [...(fetched.get(run.name)?.columns.keys() ?? [])]));
  const rank = (title) => Object.values(COUNTS).indexOf(title);
  const titles = [...all].sort((a, b) => rank(a) - rank(b) || byName(a, b));
  $("curves").hidden = !titles.length;
  for (const [title, { plot, box }] of [...charts].filter(([title]) => !all.has(title))) {
    plot?.destroy();
    sight.unobserve(box);
    box.remove();
    charts.delete(title);
  }
  for (const [place, title] of titles.entries()) {
    if (!charts.has(title)) {
      const box = element("div", "chart", element("h3", "", title));
      [box.dataset.title, box.style.minHeight] = [title, `${HEIGHT + 40}px`];
      $("charts").insertBefore(box, $("charts").children[place] ?? null);
      charts.set(title, { box });
      sight.observe(box);
    }
    charts.get(title).isStale = true;
    draw(title);
  }
}

export function redrawCurves() {
  for (const chart of charts.values()) chart.lines = null;
  drawAll();
}

/** @type {(runs: object[], colourOf: (name: string) => string, onRound: (round: number) => void) => Promise<void>} */
export async function updateCurves(runs, colourOf, onRound) {
  latest = { runs, colourOf, onRound };
  const outcomes = await Promise.allSettled(runs.map(catchUp));
  const state = JSON.stringify(latest.runs.map((run) => [run.name, fetched.get(run.name)?.stamp]));
  if (state !== drawn) drawAll();
  drawn = state;
  const failed = outcomes.find((outcome) => outcome.status === "rejected");
  if (failed) throw failed.reason;
}

$("logarithmic").onchange = redrawCurves;
new ResizeObserver(() => {
  for (const { plot, box } of charts.values()) {
    if (plot && plot.width !== box.clientWidth) plot.setSize({ width: box.clientWidth, height: HEIGHT });
  }
}).observe($("charts"));
