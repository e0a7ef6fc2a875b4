// The charts of the ticked runs, which share one legend and one zoom.

import { Chart } from "./chart.js";
import { curves } from "./curves.js";
import { byName, bytes, epsilon, shortNames } from "./format.js";
import { html, Swatch } from "./html.js";
import { valuesByRound } from "./lines.js";
import { Component } from "./vendor/preact.js";
import { change, penOf, view } from "./view.js";

/** The numbers that a round has beside its metrics, in the order of their charts. */
const COUNTS = {
  epsilon: { title: "ε spent", format: epsilon },
  seconds: { title: "seconds a round" },
  clients: { title: "updates combined", isWhole: true },
  failures: { title: "failures", isWhole: true },
  bytes_up: { title: "bytes up", format: bytes },
  bytes_down: { title: "bytes down", format: bytes },
  mean_staleness: { title: "mean staleness" },
  max_staleness: { title: "highest staleness", isWhole: true },
};

/** @type {(runs: object[], kind: string, name: string) => import("./lines.js").Line[]} */
function linesOf(runs, kind, name) {
  const line = (run) => ({
    name: run.name,
    label: run.label,
    pen: run.pen,
    values: valuesByRound(run.rounds, run[kind].get(name)),
  });
  return runs.filter((run) => run[kind].has(name)).map(line);
}

/** @type {(props: {name: "from" | "to", whole: number}) => any} */
function Bound({ name, whole }) {
  const onInput = ({ target }) =>
    change({ [name]: /^\d+$/.test(target.value) ? Number(target.value) : null });
  return html`<label>${name} <input type="number" min="0" placeholder=${whole} value=${view[name] ?? ""} onInput=${onInput} /></label>`;
}

/** @type {(run: object) => any} */
function legendEntry({ name, label, pen, rounds }) {
  const onClick = () => change({ from: rounds[0], to: rounds.at(-1) });
  return html`<button key=${name} class="plain" title="Show the rounds of ${name}" onClick=${onClick}><${Swatch} pen=${pen} /> ${label}</button>`;
}

/** All that the charts depend on. @type {(runs: object[]) => string} */
const versionOf = (runs) =>
  JSON.stringify([
    view.from,
    view.to,
    view.log,
    runs.map(({ name, epsilon_budget }) => [
      name,
      epsilon_budget,
      curves.get(name)?.stamp,
      penOf(name),
    ]),
  ]);

export class Metrics extends Component {
  shouldComponentUpdate({ runs }) {
    return versionOf(runs) !== this.version;
  }

  /** @param {{runs: object[]}} props */
  render({ runs: ticked }) {
    const version = versionOf(ticked);
    this.version = version;
    const fetched = ticked.filter(({ name }) => curves.get(name)?.rounds.length);
    if (!fetched.length) return null;
    const labels = shortNames(fetched.map(({ name }) => name));
    const runs = fetched.map(({ name, epsilon_budget: budget }, index) => ({
      name,
      budget,
      label: labels[index],
      pen: penOf(name),
      ...curves.get(name),
    }));
    const [first, last] = [
      Math.min(...runs.map((run) => run.rounds[0])),
      Math.max(...runs.map((run) => run.rounds.at(-1))),
    ];
    const range = [view.from ?? first, view.to ?? last].map((round) =>
      Math.min(Math.max(round, first), last),
    );
    const shared = { range, version, limits: [] };
    const names = [...new Set(runs.flatMap((run) => [...run.metrics.keys()]))].sort(byName);
    const metric = (name) =>
      html`<${Chart} key="metric ${name}" ...${shared} title=${name} lines=${linesOf(runs, "metrics", name)} isLog=${view.log} />`;
    const budgets = runs
      .filter((run) => run.budget != null)
      .map(({ budget, pen }) => ({ value: budget, pen }));
    const countChart = ([name, count]) => {
      const [lines, limits] = [linesOf(runs, "counts", name), name === "epsilon" ? budgets : []];
      return (
        lines.length > 0 &&
        html`<${Chart} key=${name} ...${shared} title=${count.title} lines=${lines} count=${count} limits=${limits} />`
      );
    };
    return html`<section id="metrics">
      <div class="bar">
        <h2>Metrics</h2>
        <span class="hint quiet">Click a point to see its round. Drag to zoom. × marks a value that can't be drawn.</span>
        <${Bound} name="from" whole=${first} />
        <${Bound} name="to" whole=${last} />
        <button disabled=${(view.from ?? view.to) == null} onClick=${() => change({ from: null, to: null })}>All rounds</button>
        <label><input type="checkbox" checked=${view.log} onChange=${() => change({ log: !view.log })} /> log scale</label>
      </div>
      <div id="legend">${runs.map(legendEntry)}</div>
      <div id="charts" class="grid">${names.map(metric)}${Object.entries(COUNTS).map(countChart)}</div>
    </section>`;
  }
}
