// Keeps asking the server, draws the page, and says when what it shows is old.

import { ask, setToken, Unauthorized, Unreachable } from "./api.js";
import { curves, fetchCurves } from "./curves.js";
import { Fleet } from "./fleet.js";
import { html } from "./html.js";
import { Metrics } from "./metrics.js";
import { fetchRound, Round } from "./round.js";
import { Runs } from "./runs.js";
import { Settings } from "./settings.js";
import { render } from "./vendor/preact.js";
import { tickNewRuns, view, watchView } from "./view.js";

/** The seconds between two polls. */
const PAUSE = 1;
/** The seconds without an answer after which the page marks its data as old. */
const OLD_AFTER = 3;
/** The seconds without an answer about the fleet after which the page says that the manager is slow. */
const MANAGER_SLOW_AFTER = 6;
/** The seconds after which a poll is given up. */
const TIMEOUT = 20;

/** What the server last said, and when. `runs` is null if it shows none. */
const known = { runs: null, fleet: null, at: null };
/** The error of the last poll, if it has failed or is overdue. */
let trouble = null;

/** Runs `work`, never twice at once. A call that comes meanwhile makes it run once more. */
function oneAtATime(work) {
  let [isBusy, isWanted] = [false, false];
  return async () => {
    isWanted = true;
    while (isWanted && !isBusy) {
      [isBusy, isWanted] = [true, false];
      await work().finally(() => {
        isBusy = false;
      });
      draw();
    }
  };
}

/** @type {(runs: object[]) => object[]} */
const ticked = (runs) => view.ticked.flatMap((name) => runs.filter((run) => run.name === name));

const updateCurves = oneAtATime(() =>
  fetchCurves(ticked(known.runs ?? []).filter((run) => run.stamp)),
);
const updateRound = oneAtATime(() => fetchRound(ticked(known.runs ?? [])));
const updateFleet = oneAtATime(async () => {
  const late = setTimeout(() => {
    known.fleet = trouble ? known.fleet : { error: "The manager is slow to answer." };
  }, 1000 * MANAGER_SLOW_AFTER);
  known.fleet = await ask("fleet", {}, TIMEOUT).catch(() => known.fleet);
  clearTimeout(late);
});

/** New runs come first, the latest on top. The others keep their places, so that no row moves from under a click. */
function inStableOrder(runs) {
  const places = new Map(known.runs?.map((run, index) => [run.name, index]));
  const place = (run) => places.get(run.name) ?? -1;
  return runs.toSorted(
    (a, b) => place(a) - place(b) || Boolean(b.live) - Boolean(a.live) || b.time - a.time,
  );
}

function Banner() {
  const since = known.at && new Date(known.at).toLocaleTimeString();
  const old = since ? ` This is old: it is what the server sent at ${since}.` : "";
  if (!(trouble instanceof Unreachable)) return html`<p class="error">${trouble.message}${old}</p>`;
  // `redpoll run --dashboard` closes its dashboard when it ends.
  const hasEnded = known.runs?.length === 1 && known.runs[0].state === "finished";
  if (hasEnded) return html`<p>The run has finished, and the server no longer answers.${old}</p>`;
  return html`<p class="error">The server does not answer.${old}</p>`;
}

function Login() {
  const onSubmit = (event) => {
    event.preventDefault();
    setToken(event.target.elements.token.value);
    poll();
  };
  return html`<form onSubmit=${onSubmit}>
    <label>Token <input name="token" type="password" autocomplete="off" required /></label> <button>Open</button>
    <p class="quiet">It is in the file that the command named when it started.</p>
  </form>`;
}

function Page() {
  const runs = known.runs?.map((run) => ({
    ...run,
    error: run.error ?? curves.get(run.name)?.error,
  }));
  const chosen = ticked(runs ?? []);
  return html`
    <header class=${trouble && known.at && "old"}>
      <h1><img src="icon.svg" alt="" /> Redpoll</h1>
      <div id="trouble" role="status">${trouble && html`<${Banner} />`}</div>
    </header>
    ${trouble instanceof Unauthorized && html`<${Login} />`}
    <main class=${trouble && "old"}>
      ${runs && html`<${Runs} runs=${runs} now=${known.at} />`}
      <${Settings} runs=${chosen} />
      <${Metrics} runs=${chosen} />
      <${Round} runs=${chosen} />
      ${known.fleet && html`<${Fleet} fleet=${known.fleet} />`}
    </main>`;
}

function draw() {
  render(html`<${Page} />`, document.body);
}

function update() {
  draw();
  updateCurves();
  updateRound();
}

const poll = oneAtATime(async () => {
  const overdue = setTimeout(() => {
    trouble = new Unreachable();
    draw();
  }, 1000 * OLD_AFTER);
  try {
    const { runs, has_fleet: hasFleet } = await ask("runs", {}, TIMEOUT);
    Object.assign(known, {
      runs: runs && inStableOrder(runs),
      fleet: hasFleet ? known.fleet : null,
      at: Date.now(),
    });
    trouble = null;
    tickNewRuns(known.runs ?? []);
    // None of these is waited for, so that a slow manager or a long history does not delay the next poll.
    if (hasFleet) updateFleet();
    update();
  } catch (error) {
    trouble = error;
  }
  clearTimeout(overdue);
});

/** A link may bring the token. It is taken out of the address, which people share. */
function takeToken() {
  if (!location.hash.startsWith("#token=")) return;
  setToken(location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname + location.search);
}

addEventListener("hashchange", takeToken);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
watchView(update);
takeToken();
for (;;) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, 1000 * PAUSE));
}
