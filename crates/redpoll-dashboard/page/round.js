// One round, client by client: when each worked, why it failed, and how far its update lies.

import { $, ask, byName, counted, element, number, showSome, span } from "./common.js";

/** A client stands out at this many times the median. Slow also takes a gap that people notice. */
const FAR = 3;
const SLOW = 2;
const NOTICEABLE = 0.1;

const ORDERS = {
  notable: (a, b) => !!b.cause - !!a.cause || b.isFar - a.isFar || b.isSlow - a.isSlow,
  end: (a, b) => b.took - a.took,
  distance: (a, b) => (b.distance ?? -1) - (a.distance ?? -1),
  name: () => 0,
};

let runs = [];
let wanted = "";
let shown = null;

/** The lower median, so that one of two clients can stand out. @type {(values: number[]) => number} */
const median = (values) => values.toSorted((a, b) => a - b)[(values.length - 1) >> 1] ?? 0;

/** @type {(line: object) => object[]} */
function clientsOf(line) {
  const fields = [line.timeline, line.distances, line.failures, line.client_metrics];
  const [timeline, distances, failures, metrics] = fields.map((field) => new Map(Object.entries(field ?? {})));
  const names = new Set([...(line.clients ?? []), ...timeline.keys(), ...failures.keys()]);
  const clients = [...names].map((name) => {
    const calls = timeline.get(name) ?? [];
    const [, start, end] = calls.findLast(([hook]) => hook === "train") ?? ["", 0, 0];
    // A distance that overflows is null.
    const distance = distances.has(name) ? (distances.get(name) ?? Infinity) : undefined;
    return { name, calls, took: end - start, distance, cause: failures.get(name), metrics: metrics.get(name) ?? {} };
  });
  const combined = clients.filter((client) => client.distance !== undefined);
  const [time, distance] = ["took", "distance"].map((field) => median(combined.map((client) => client[field])));
  for (const client of clients) {
    client.isSlow = !client.cause && client.took > Math.max(SLOW * time, time + NOTICEABLE);
    client.isFar = combined.length > 2 && client.distance > FAR * distance;
  }
  return clients;
}

/** @type {(className: string, from: number, to: number, title: string) => HTMLElement} */
function bar(className, from, to, title) {
  const made = Object.assign(element("i", className), { title });
  const [left, right] = [from, to].map((share) => 100 * Math.min(share || 0, 1));
  Object.assign(made.style, { left: `${left}%`, width: `${right - left}%` });
  return made;
}

/** @type {(client: object, seconds: number, farthest: number) => HTMLElement} */
function row({ name, calls, distance, cause, metrics, isSlow, isFar }, seconds, farthest) {
  const tags = [cause && "failed", isFar && "far", isSlow && "slow"].filter(Boolean);
  const title = element("span", "", name, ...tags.map((tag) => element("span", `tag ${tag}`, tag)));
  title.title = Object.entries(metrics).map(([metric, value]) => `${metric} ${number(value)}`).join("\n");
  const bars = calls.map(([hook, start, end, isGood]) => {
    const kind = !isGood ? "failed" : hook !== "train" ? "evaluate" : isSlow ? "slow" : "train";
    return bar(kind, start / seconds, end / seconds, `${hook}: ${span(end - start)}`);
  });
  const gauge = element("span", "distance");
  if (distance !== undefined) {
    const share = distance === Infinity ? 1 : distance / farthest;
    gauge.append(element("span", "track", bar(isFar ? "far" : "near", 0, share, "")), number(distance));
  }
  const why = cause ? [element("pre", "cause", cause)] : [];
  return element("div", "client", title, element("span", "track", ...bars), gauge, ...why);
}

function draw() {
  const { line, clients } = shown;
  const count = (test) => clients.filter(test).length;
  const notable = { failed: count((c) => c.cause), far: count((c) => c.isFar), slow: count((c) => c.isSlow) };
  const notes = Object.entries(notable).filter(([, count]) => count).map(([tag, count]) => `${count} ${tag}`);
  const summary = line.clients
    ? `${counted(line.clients.length, "client")} and ${counted(line.samples, "sample")} in ${span(line.seconds)}`
    : `epsilon ${number(line.epsilon)} · privacy withholds the clients`;
  $("round-summary").textContent = [summary, ...notes].join(" · ");
  $("round-seconds").textContent = line.clients ? span(line.seconds) : "";
  const farthest = clients.reduce((most, { distance }) => Math.max(most, distance ?? 0), 0);
  clients.sort((a, b) => ORDERS[$("order").value](a, b) || byName(a.name, b.name));
  showSome($("clients"), clients, (some) => some.map((client) => row(client, line.seconds, farthest)));
}

async function refresh() {
  const run = runs.find((run) => run.name === $("round-run").value);
  if (!run) return;
  const given = Math.round(Number($("round-number").value));
  const round = $("follow").checked ? run.round : Math.min(Math.max(given, 1), run.round);
  for (const input of [$("round-number"), $("round-slider")]) {
    input.max = run.round;
    if (input !== document.activeElement || $("follow").checked) input.value = round;
  }
  const request = JSON.stringify([run.name, round, round === run.round && run.stamp]);
  if (request === wanted) return;
  wanted = request;
  const line = await ask("round", { run: run.name, round }).catch((error) => {
    wanted = "";
    throw error;
  });
  if (request !== wanted) return;
  shown = { line, clients: clientsOf(line) };
  draw();
}

/** What fails here is tried again, and reported, with the page's next poll. */
const refreshQuietly = () => refresh().catch(() => {});

/** @type {(round: number | string) => void} */
export function chooseRound(round) {
  $("follow").checked = false;
  if ($("round-number").value !== String(round)) $("round-number").value = round;
  refreshQuietly();
}

/** @type {(runs: object[]) => Promise<void>} */
export async function updateRound(chosen) {
  const select = $("round-run");
  if (JSON.stringify(chosen.map((run) => run.name)) !== JSON.stringify(runs.map((run) => run.name))) {
    const before = select.value;
    select.replaceChildren(...chosen.map(({ name }) => new Option(name, name, false, name === before)));
  }
  runs = chosen;
  $("round").hidden = !runs.length;
  await refresh();
}

$("round-number").oninput = $("round-slider").oninput = (event) => chooseRound(event.target.value);
$("round-run").onchange = $("follow").onchange = refreshQuietly;
$("order").onchange = () => shown && draw();
