// One round of one run: when each client worked, why it failed, how far its update lies, and the pooled metrics.

import { ask, NoAccess } from "./api.js";
import { clientsOf } from "./clients.js";
import { curves } from "./curves.js";
import { Cause } from "./failures.js";
import { byName, bytes, counted, duration, epsilon, number, shortNames } from "./format.js";
import { FirstItems, html, Tag } from "./html.js";
import { Plots } from "./plots.js";
import { change, view } from "./view.js";

const ORDERS = new Map([
  ["notable first", (a, b) => b.isFailed - a.isFailed || b.isFar - a.isFar || b.isSlow - a.isSlow],
  ["slowest", (a, b) => b.seconds - a.seconds],
  ["farthest", (a, b) => (b.distance ?? -1) - (a.distance ?? -1)],
  ["by name", () => 0],
]);

/** What was last fetched: its `request`, its run's `name`, and the `line`, `clients` and `plots`, or an `error`. */
let fetched = {};

/** The run and the round that the view names. @type {(runs: object[]) => {run?: object, first: number, round: number}} */
function chosen(runs) {
  const named = runs.find((run) => run.name === view.of);
  const run = named ?? runs.find((run) => run.round != null);
  const first = curves.get(run?.name)?.rounds[0] ?? Math.min(run?.round, 1);
  const round =
    named && view.round != null ? Math.min(Math.max(view.round, first), run.round) : run?.round;
  return { run, first, round };
}

/** It must not be called again before it has ended. @type {(runs: object[]) => Promise<void>} */
export async function fetchRound(runs) {
  const { run, round } = chosen(runs);
  // The stamp changes when another run takes the folder.
  const request = JSON.stringify([run?.name, round, run?.stamp]);
  if (request === fetched.request) return;
  try {
    const answer = run?.stamp ? await ask("round", { run: run.name, round }) : {};
    fetched = { request, name: run?.name, ...answer, clients: clientsOf(answer.line ?? {}) };
  } catch (error) {
    if (error instanceof NoAccess) return;
    fetched = { name: run.name, error: error.message };
  }
}

/** A bar over a share of its track. @type {(kind: string, from: number, to: number, title?: string) => any} */
function bar(kind, from, to, title) {
  const [left, right] = [from, to].map((share) => 100 * Math.min(share || 0, 1));
  return html`<i class=${kind} title=${title} style=${{ left: `${left}%`, width: `${right - left}%` }} />`;
}

/** @type {(props: {client: object, seconds: number, farthest: number}) => any} */
function Client({ client, seconds, farthest }) {
  const { name, calls, distance, cause, metrics, staleness, isFailed, isFar, isWarmUp } = client;
  const slowHooks = new Set(calls.filter((call) => call.isSlow).map((call) => call.hook));
  const callBar = ({ hook, start, end, hasSucceeded, isSlow }) => {
    const kind = !hasSucceeded
      ? "failed"
      : isSlow
        ? "slow"
        : hook === "train"
          ? "train"
          : "evaluate";
    return bar(kind, start / seconds, end / seconds, `${hook}: ${duration(end - start)}`);
  };
  const isInfinite = distance === Number.POSITIVE_INFINITY;
  const gauge = html`<span class="track">${bar(isFar ? "far" : "near", 0, isInfinite ? 1 : distance / farthest)}</span>
    ${isInfinite ? "∞" : number(distance)}`;
  const title = Object.entries(metrics).map(
    ([metric, value]) => `${metric} ${number(value ?? Number.NaN)}`,
  );
  return html`<div class="client">
    <span title=${title.join("\n")}>
      ${name}${isFailed && html`<${Tag} kind="failed" />`}${isFar && html`<${Tag} kind="far" />`}
      ${[...slowHooks].map((hook) => html`<${Tag} kind="slow">slow in ${hook}<//>`)}
      ${isWarmUp && html`<${Tag} kind="first-call">first call<//>`}
      ${staleness && html`<${Tag} kind="staleness">staleness ${staleness.join(", ")}<//>`}
    </span>
    <span class="track">${calls.map(callBar)}</span>
    <span class="distance">${distance != null && gauge}</span>
    ${isFailed && html`<${Cause} cause=${cause} />`}
  </div>`;
}

/** @type {(line: object, clients: object[]) => string} */
function summary(line, clients) {
  const spent = line.epsilon != null && `ε ${epsilon(line.epsilon)}`;
  if (!line.clients) return `Round ${line.round}: ${spent} · privacy withholds the clients`;
  const notable = Object.entries({ failed: "isFailed", far: "isFar", slow: "isSlow" }).map(
    ([tag, field]) => {
      const count = clients.filter((client) => client[field]).length;
      return count > 0 && `${count} ${tag}`;
    },
  );
  const parts = [
    `Round ${line.round}: ${counted(line.clients.length, "update")} and ${counted(line.samples, "sample")} in ${duration(line.seconds)}`,
    line.bytes_up != null && `${bytes(line.bytes_up)} up, ${bytes(line.bytes_down)} down`,
    spent,
    ...notable,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** @type {(props: {line: object, clients: object[], isSecure: boolean}) => any} */
function Clients({ line, clients, isSecure }) {
  const order = ORDERS.get(view.order) ?? ORDERS.get("notable first");
  const sorted = clients.toSorted((a, b) => order(a, b) || byName(a.name, b.name));
  const farthest = clients.reduce(
    (most, { distance }) => (Number.isFinite(distance) ? Math.max(most, distance) : most),
    0,
  );
  const row = (client) =>
    html`<${Client} key=${client.name} client=${client} seconds=${line.seconds} farthest=${farthest} />`;
  return html`
    <div class="client heading quiet">
      <span>Client</span>
      <span class="axis">
        <span>0 s</span>
        <span><i class="train" /> train <i class="evaluate" /> other calls <i class="slow" /> slow <i class="failed" /> failed</span>
        <span>${duration(line.seconds)}</span>
      </span>
      <span>${isSecure ? "A secure sum has no distances" : "Distance from the aggregate"}</span>
    </div>
    <div id="clients"><${FirstItems} items=${sorted} draw=${(some) => some.map(row)} /></div>`;
}

/** @type {(props: {runs: object[]}) => any} */
export function Round({ runs }) {
  const { run, first, round } = chosen(runs);
  if (!run) return null;
  const { line, clients, plots, error } = fetched.name === run.name && run.stamp ? fetched : {};
  const follows = view.round == null || view.of !== run.name;
  const choose = ({ target }) =>
    target.value && change({ of: run.name, round: Math.max(Math.round(target.value), 0) });
  const numbers = { min: first, max: run.round ?? 0, value: round ?? "" };
  const labels = shortNames(runs.map(({ name }) => name));
  return html`<section id="round">
    <div class="bar">
      <h2>Round</h2>
      <input id="round-number" type="number" aria-label="Round" ...${numbers} onInput=${choose} />
      <label>of <select id="round-run" value=${run.name} onChange=${({ target }) => change({ of: target.value })}>
        ${runs.map(({ name }, index) => html`<option key=${name} value=${name}>${labels[index]}</option>`)}
      </select></label>
      <label>
        <input type="checkbox" checked=${follows} onChange=${() => change({ of: run.name, round: follows ? round : null })} /> latest
      </label>
      <input type="range" aria-label="Slide to a round" ...${numbers} onInput=${choose} />
      <label>order <select onChange=${({ target }) => change({ order: target.value })}>
        ${[...ORDERS.keys()].map((name) => html`<option selected=${name === view.order}>${name}</option>`)}
      </select></label>
    </div>
    <p id="round-summary">${line ? summary(line, clients) : (error ?? run.error ?? (!run.stamp && "It has no round yet."))}</p>
    ${line && html`<${Plots} plots=${plots} round=${line.round} />`}
    ${line?.clients && html`<${Clients} key=${run.name} line=${line} clients=${clients} isSecure=${Boolean(run.settings.secure)} />`}
  </section>`;
}
