// What the user has chosen to see. It is kept in the page's address, so that a view can be reloaded and shared.

import { colour } from "./html.js";

/** @typedef {{colour: string, isDashed: boolean}} Pen */

const SHOWN_AT_FIRST = 4;

const query = new URLSearchParams(location.search);
const whole = (name) => (/^\d+$/.test(query.get(name)) ? Number(query.get(name)) : null);

export const view = {
  /** The ticked runs. A run's index picks its colour, so an unticked run leaves "" behind to keep the others' colours. @type {string[]} */
  ticked: query.getAll("run"),
  /** The run and the round whose clients are shown. A round of null follows the run. */
  of: query.get("of"),
  round: whole("round"),
  /** The rounds that all charts show. */
  from: whole("from"),
  to: whole("to"),
  log: query.has("log"),
  order: query.get("order"),
  filter: query.get("filter") ?? "",
  /** The column by which the table of runs is sorted. */
  sort: query.get("sort"),
  descending: query.has("descending"),
};

/** Until the user changes the view, the page ticks runs itself. */
let isChosen = query.has("run");
const seen = new Set();
let listener = () => {};

/** @type {(onChange: () => void) => void} */
export function watchView(onChange) {
  listener = onChange;
}

/** @type {(changes: Partial<typeof view>) => void} */
export function change(changes) {
  Object.assign(view, changes);
  isChosen = true;
  const { ticked, ...rest } = view;
  const runs = (ticked.length ? ticked : [""]).map((name) => ["run", name]);
  const given = Object.entries(rest).filter(([, value]) => value || value === 0);
  listener();
  history.replaceState(null, "", `?${new URLSearchParams([...runs, ...given])}`);
}

/** `ticked` with `names` in its first free places. @type {(ticked: string[], names: string[]) => string[]} */
function withRuns(ticked, names) {
  const added = names.filter((name) => !ticked.includes(name));
  return [...ticked.map((name) => name || (added.shift() ?? "")), ...added];
}

/** @type {(names: string[], isTicked: boolean) => void} */
export function tick(names, isTicked) {
  const without = view.ticked.map((name) => (names.includes(name) ? "" : name));
  const ticked = isTicked ? withRuns(view.ticked, names) : without;
  change({ ticked: ticked.slice(0, ticked.findLastIndex(Boolean) + 1) });
}

/** Ticks the first of `runs`, and later each new one that is running. @type {(runs: object[]) => void} */
export function tickNewRuns(runs) {
  const isFirst = !seen.size;
  for (const { name, live } of runs.filter(({ name }) => !seen.has(name))) {
    seen.add(name);
    if (!isChosen && (view.ticked.length < SHOWN_AT_FIRST || (live && !isFirst))) {
      view.ticked = withRuns(view.ticked, [name]);
    }
  }
}

/** How a ticked run's lines are drawn. Past the palette's end they are dashed. @type {(name: string) => Pen} */
export function penOf(name) {
  const [palette, index] = [colour("runs").split(/\s+/), view.ticked.indexOf(name)];
  return { colour: palette[index % palette.length], isDashed: index >= palette.length };
}
