// The manager's workers, its leases and its queue.

import { counted, duration, listed } from "./format.js";
import { FirstItems, html } from "./html.js";

/** @type {(item: {seconds: number}) => string} */
const age = ({ seconds }) => duration(Math.max(1, Math.round(seconds)));

const WORKERS = {
  Worker: ({ name }) => name,
  Kind: ({ kind }) => kind,
  State: ({ leased }) => (leased ? "leased" : "free"),
  Devices: ({ devices }) => devices.join(", "),
  Cores: ({ cores }) => cores || "",
  Memory: ({ memory }) => (memory ? `${(memory / 2 ** 30).toFixed(1)}\u00a0GiB` : ""),
  From: ({ address }) => address,
  "Connected for": age,
};

const LEASES = {
  "Lease on": ({ worker }) => worker,
  User: ({ user }) => user,
  For: age,
  Left: ({ seconds_left: left }) => (left == null ? "" : duration(left)),
};

const QUEUE = {
  "Request for": ({ wanted }) => wanted || "any worker",
  User: ({ user }) => user,
  Priority: ({ priority }) => priority,
  For: age,
  "Why it waits": ({ reason }) => reason,
};

/** A row with a key stays as it is when others come or go, and keeps its selected text. */
function Table({ id, items, columns, keyOf = () => undefined }) {
  const row = (item) =>
    html`<tr key=${keyOf(item)}>${Object.values(columns).map((cell) => html`<td>${cell(item)}</td>`)}</tr>`;
  const table = (some) => html`<table>
    <thead><tr>${Object.keys(columns).map((name) => html`<th>${name}</th>`)}</tr></thead>
    <tbody>${some.map(row)}</tbody>
  </table>`;
  return (
    items.length > 0 &&
    html`<div id=${id} class="scroll"><${FirstItems} items=${items} draw=${table} /></div>`
  );
}

/** @type {(props: {fleet: object}) => any} */
export function Fleet({
  fleet: { error, is_withheld: isWithheld, workers = [], leases = [], waiting = [], offline = [] },
}) {
  const counts = [
    counted(workers.length, "worker"),
    `${leases.length} leased`,
    `${counted(waiting.length, "request")} waiting`,
  ];
  const away = offline.length ? [`${offline.length} offline: ${listed(offline)}`] : [];
  const summary = isWithheld
    ? "Privacy withholds the fleet while a private run is running."
    : [...counts, ...away].join(" · ");
  return html`<section id="fleet">
    <h2>Fleet</h2>
    <p id="fleet-summary" class=${error && "error"}>${error ?? summary}</p>
    <${Table} id="workers" items=${workers} columns=${WORKERS} keyOf=${({ name }) => name} />
    <${Table} id="leases" items=${leases} columns=${LEASES} keyOf=${({ worker }) => worker} />
    <${Table} id="queue" items=${waiting} columns=${QUEUE} />
  </section>`;
}
