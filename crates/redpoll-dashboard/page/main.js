// Lists the runs, and keeps the page up to date.

import { $, Unauthorized, ask, byName, colour, element, span } from "./common.js";
import { redrawCurves, updateCurves } from "./curves.js";
import { updateFleet } from "./fleet.js";
import { chooseRound, updateRound } from "./round.js";

const PAUSE = 1000;
const SHOWN_AT_FIRST = 4;

/** Each listed run's row, by its name. @type {Map<string, HTMLElement>} */
const rows = new Map();
/** The index in the palette of each run that is shown. @type {Map<string, number>} */
const shown = new Map();
let runs = [];
let hasFleet = false;

/** @type {(name: string) => void} */
function show(name) {
  const taken = new Set(shown.values());
  shown.set(name, [...Array(taken.size + 1).keys()].find((place) => !taken.has(place)));
}

/** @type {(name: string) => string} */
function colourOf(name) {
  const palette = colour("runs").split(/\s+/);
  return shown.has(name) ? palette[shown.get(name) % palette.length] : "transparent";
}

/** @type {(run: object) => string} */
function describe({ round, time, live }) {
  if (!live && round && time == null) return `round ${round}`;
  if (!live) return round ? `round ${round}, ${span(Math.max(1, Date.now() / 1000 - time))} ago` : "no round yet";
  const out = live.out?.length ? `; still out: ${live.out.join(", ")}` : "";
  const phase = live.calls ? `round ${live.round}: ${live.phase} ${live.done}/${live.calls}${out}` : `round ${round}`;
  return [phase, live.notice].filter(Boolean).join(" · ");
}

/** @type {(name: string) => HTMLElement} */
function newRow(name) {
  const box = Object.assign(element("input", ""), { type: "checkbox", checked: shown.has(name) });
  box.onchange = () => {
    if (box.checked) show(name);
    else shown.delete(name);
    attempt(showRuns);
  };
  const title = element("span", "", box, " ", element("i", ""), " ", element("b", "", name), element("span", "tag live", "live"));
  return element("label", "run", title, element("span", "quiet"), element("span", "error"));
}

function listRuns() {
  const newest = runs.toSorted((a, b) => !!b.live - !!a.live || b.time - a.time);
  const isFirst = !rows.size;
  for (const run of newest.filter((run) => !rows.has(run.name))) {
    if (shown.size < SHOWN_AT_FIRST || (run.live && !isFirst)) show(run.name);
    rows.set(run.name, newRow(run.name));
  }
  const names = new Set(runs.map((run) => run.name));
  for (const name of [...rows.keys()].filter((name) => !names.has(name))) {
    rows.delete(name);
    shown.delete(name);
  }
  for (const run of runs) {
    const row = rows.get(run.name);
    row.querySelector("i").style.background = colourOf(run.name);
    row.querySelector(".tag").hidden = !run.live;
    row.querySelector(".quiet").textContent = describe(run);
    row.querySelector(".error").textContent = run.error ?? "";
  }
  // Rows stay where they are, so that none moves from under a click.
  const [list, all] = [$("run-list"), [...rows.values()]];
  if (!all.length) list.replaceChildren(element("p", "quiet", "There is no run in this folder yet."));
  else if (all.length !== list.children.length || all.some((row) => !row.isConnected)) list.replaceChildren(...all);
}

async function showRuns() {
  listRuns();
  const chosen = runs.filter((run) => shown.has(run.name) && run.round).sort((a, b) => shown.get(a.name) - shown.get(b.name) || byName(a.name, b.name));
  await Promise.all([updateCurves(chosen, colourOf, chooseRound), updateRound(chosen)]);
}

/** Says what goes wrong, and leaves on the page what it has. @type {(work: () => Promise<void>) => Promise<void>} */
async function attempt(work) {
  try {
    await work();
    $("trouble").textContent = "";
    $("login").hidden = true;
  } catch (error) {
    $("login").hidden = !(error instanceof Unauthorized);
    const isGone = error instanceof TypeError && /fetch|load/i.test(error.message);
    $("trouble").textContent = isGone ? "The server has stopped; this is the last that it sent." : error.message;
  }
}

async function lookAtRuns() {
  const answer = await ask("runs");
  [runs, hasFleet] = [answer.runs ?? [], answer.has_fleet];
  $("runs").hidden = !answer.runs;
  // The fleet is polled separately, so that a slow manager does not delay the runs.
  if (hasFleet) updateFleet();
  await showRuns();
}

async function keepLooking() {
  for (;;) {
    if (!document.hidden) await attempt(lookAtRuns);
    await new Promise((resolve) => setTimeout(resolve, PAUSE));
  }
}

function takeToken() {
  if (!location.hash.startsWith("#token=")) return;
  sessionStorage.setItem("token", location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value);
  attempt(lookAtRuns);
};
matchMedia("(prefers-color-scheme: dark)").onchange = redrawCurves;
onhashchange = takeToken;
takeToken();
keepLooking();
