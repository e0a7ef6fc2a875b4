// The table of runs, which ticks, sorts and filters them, and saves them as CSV.

import { download } from "./csv.js";
import { byName, digitsFor, duration, number } from "./format.js";
import { FirstItems, html, Swatch, Tag } from "./html.js";
import { Budget, Details, hasDetails, progress, stateOf } from "./run-state.js";
import { differs, settingNames } from "./settings.js";
import { change, penOf, tick, view } from "./view.js";

/** The most settings, and the most metrics, that get a column on the page. The CSV file has them all. */
const MOST_COLUMNS = 30;
/** The most runs that the box in the table's head ticks. */
const MOST_TICKED = 24;

/**
 * `value` is what is sorted and saved. `show` is what the page has in its place.
 * @typedef {{name: string, value: (run: object) => any, show?: (run: object) => any}} Column
 */

/** A setting's text as a number, if no digit is lost by that. @type {(text?: string) => any} */
function numberOrText(text) {
  const isNumber = /^-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]?\d+)?$/.test(text);
  return isNumber && Number.isFinite(Number(text)) ? Number(text) : text;
}

/** @type {(name: string) => Column} */
const settingColumn = (name) => ({
  name,
  value: (run) => (name === "version" ? run.settings[name] : numberOrText(run.settings[name])),
  show: (run) => run.settings[name],
});

/** @type {(runs: object[]) => Column[]} */
function metricColumns(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))];
  const isScore = (name) => /^(test|evaluate)\./.test(name);
  return names
    .sort((a, b) => isScore(b) - isScore(a) || byName(a, b))
    .map((name) => ({
      name,
      value: (run) => (Object.hasOwn(run.metrics, name) ? Number(run.metrics[name]) : null),
    }));
}

/** @type {(runs: object[], now: number) => Column[]} */
function shownColumns(runs, now) {
  const settings = settingNames(runs).filter((name) => differs(runs, name));
  const withDigits = ({ name, value }) => {
    const digits = digitsFor(runs.map(value));
    return { name, value, show: (run) => number(value(run), digits) };
  };
  const spent = {
    name: "epsilon",
    value: (run) => run.epsilon,
    show: (run) => html`<${Budget} run=${run} />`,
  };
  const age = ({ time }) => time && `${duration(Math.max(1, Math.round(now / 1000 - time)))} ago`;
  return [
    { name: "state", value: stateOf, show: (run) => html`<${Tag} kind=${stateOf(run)} />` },
    { name: "round", value: (run) => run.round, show: progress },
    ...(runs.some((run) => (run.epsilon ?? run.epsilon_budget) != null) ? [spent] : []),
    ...settings.slice(0, MOST_COLUMNS).map(settingColumn),
    ...metricColumns(runs).slice(0, MOST_COLUMNS).map(withDigits),
    { name: "time", value: (run) => run.time, show: age },
  ];
}

/** @type {(runs: object[]) => void} */
function save(runs) {
  const field = (name) => ({ name, value: (run) => run[name] });
  const columns = [
    { name: "run", value: (run) => run.name },
    { name: "state", value: stateOf },
    ...["round", "last_round", "epsilon", "epsilon_budget"].map(field),
    { name: "time", value: ({ time }) => time && new Date(1000 * time).toJSON() },
    { name: "cause", value: (run) => run.error ?? run.cause },
    ...metricColumns(runs),
    ...settingNames(runs).map(settingColumn),
  ];
  const rows = runs.map((run) => columns.map(({ value }) => value(run)));
  download("runs.csv", [columns.map(({ name }) => name), ...rows]);
}

/** Whether each word of the filter is in the run's name, its state or a `setting=value`. @type {(run: object) => boolean} */
function matches(run) {
  const settings = Object.entries(run.settings).map(([name, value]) => `${name}=${value}`);
  const text = [run.name, stateOf(run), ...settings].join(" ").toLowerCase();
  return view.filter
    .toLowerCase()
    .split(/\s+/)
    .every((word) => text.includes(word));
}

/** Runs that lack the value come last, in either direction. @type {(runs: object[], column?: Column) => object[]} */
function sorted(runs, column) {
  const isMissing = (value) => value == null || Number.isNaN(value);
  const compare = (a, b) => {
    if (isMissing(a) || isMissing(b)) return isMissing(a) - isMissing(b);
    const order = typeof a === "number" && typeof b === "number" ? a - b : byName(a, b);
    return view.descending ? -order : order;
  };
  return column ? runs.toSorted((a, b) => compare(column.value(a), column.value(b))) : runs;
}

/** @type {(name: string) => any} */
function sortButton(name) {
  const isSorted = view.sort === name;
  const onClick = () => change({ sort: name, descending: isSorted && !view.descending });
  return html`<button class="plain" onClick=${onClick}>${name}${isSorted && (view.descending ? " ▾" : " ▴")}</button>`;
}

/** @type {(props: {run: object, columns: Column[]}) => any} */
function Row({ run, columns }) {
  const isTicked = view.ticked.includes(run.name);
  const details = html`<tr><td colspan=${columns.length + 1}><div class="details"><${Details} run=${run} /></div></td></tr>`;
  return html`<tbody class="run">
    <tr>
      <th><label>
        <input type="checkbox" checked=${isTicked} onChange=${() => tick([run.name], !isTicked)} />
        <${Swatch} pen=${isTicked ? penOf(run.name) : { colour: "transparent" }} />
        <b>${run.name}</b>
      </label></th>
      ${columns.map(({ name, show }) => html`<td key=${name} title=${run.settings[name]}>${show(run)}</td>`)}
    </tr>
    ${hasDetails(run) && details}
  </tbody>`;
}

/** `now` is when the server last answered. @type {(props: {runs: object[], now: number}) => any} */
export function Runs({ runs, now }) {
  const columns = shownColumns(runs, now);
  const sortable = [{ name: "run", value: (run) => run.name }, ...columns];
  const listed = sorted(
    runs.filter(matches),
    sortable.find(({ name }) => name === view.sort),
  );
  const names = listed.map((run) => run.name);
  const areTicked =
    names.length > 0 && names.slice(0, MOST_TICKED).every((name) => view.ticked.includes(name));
  const tickAll = () => tick(areTicked ? names : names.slice(0, MOST_TICKED), !areTicked);
  const table = (some) => html`<table>
    <thead><tr>
      <th><input type="checkbox" aria-label="Tick the listed runs" checked=${areTicked} onChange=${tickAll} /> ${sortButton("run")}</th>
      ${columns.map(({ name }) => html`<th key=${name}>${sortButton(name)}</th>`)}
    </tr></thead>
    ${some.map((run) => html`<${Row} key=${run.name} run=${run} columns=${columns} />`)}
  </table>`;
  const none = runs.length ? "No run matches the filter." : "There is no run in this folder yet.";
  return html`<section id="runs">
    <div class="bar">
      <h2>Runs</h2>
      <input type="search" aria-label="Filter" placeholder="Filter: a name, a state, lr=0.1" value=${view.filter}
        onInput=${(event) => change({ filter: event.target.value })} />
      <button onClick=${() => save(listed)}>Download CSV</button>
    </div>
    <div class="scroll">
      ${listed.length ? html`<${FirstItems} items=${listed} draw=${table} />` : html`<p class="quiet">${none}</p>`}
    </div>
    ${columns.length > MOST_COLUMNS && html`<p class="quiet">The table has at most ${MOST_COLUMNS} settings and ${MOST_COLUMNS} metrics. The CSV file has all.</p>`}
  </section>`;
}
