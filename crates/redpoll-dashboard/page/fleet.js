// The manager's workers, its leases and its queue.

import { $, ask, counted, element, showSome, span } from "./common.js";

let isAsking = false;

/** @type {(id: string, items: object[], columns: Record<string, (item: object) => string>) => void} */
function table(id, items, columns) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const scrolled = $(id).firstChild?.scrollLeft ?? 0;
  $(id).hidden = !items.length;
  showSome($(id), items, (some) => {
    const rows = some.map((item) => row("td", Object.values(columns).map((cell) => cell(item))));
    return [element("div", "scroll", element("table", "", row("th", Object.keys(columns)), ...rows))];
  });
  $(id).firstChild.scrollLeft = scrolled;
}

/** @type {(summary: object) => void} */
function draw({ error, workers = [], leases = [], waiting = [], offline = [] }) {
  const away = `${offline.length} offline: ${offline.slice(0, 20).join(", ")}${offline.length > 20 ? ", …" : ""}`;
  const counts = [counted(workers.length, "worker"), `${leases.length} leased`, `${counted(waiting.length, "request")} waiting`];
  $("fleet").hidden = false;
  $("fleet-summary").className = error ? "error" : "";
  $("fleet-summary").textContent = error ?? [...counts, ...(offline.length ? [away] : [])].join(" · ");
  const time = ({ seconds }) => span(Math.max(1, Math.round(seconds)));
  table("workers", workers, {
    Worker: (worker) => worker.name,
    Kind: (worker) => worker.kind,
    State: ({ leased }) => (leased ? "leased" : "free"),
    Devices: (worker) => worker.devices.join(", "),
    Cores: (worker) => worker.cores || "",
    Memory: (worker) => (worker.memory ? `${(worker.memory / 2 ** 30).toFixed(1)}\u00a0GiB` : ""),
    From: ({ address }) => address,
    "Connected for": time,
  });
  table("leases", leases, {
    "Lease on": ({ worker }) => worker,
    User: ({ user }) => user,
    For: time,
    Left: ({ seconds_left }) => (seconds_left == null ? "" : span(seconds_left)),
  });
  table("queue", waiting, {
    "Request for": ({ wanted }) => wanted || "any worker",
    User: ({ user }) => user,
    Priority: ({ priority }) => priority,
    For: time,
    "Why it waits": ({ reason }) => reason,
  });
}

/** If the server is gone, the page says so elsewhere. @type {() => Promise<void>} */
export async function updateFleet() {
  if (isAsking) return;
  isAsking = true;
  const summary = await ask("fleet").catch(() => null);
  isAsking = false;
  if (summary) draw(summary);
}
