// Shows why something has failed: the exception first, and its traceback on request.

import { listed } from "./format.js";
import { html } from "./html.js";

const TRACEBACK = "Traceback (most recent call last):";

/** What came before a traceback, and the exception that ends it. @type {(cause: string) => string} */
function headline(cause) {
  if (!cause.includes(TRACEBACK)) return cause;
  const last = cause.slice(cause.lastIndexOf(TRACEBACK)).split("\n").slice(1);
  // Frames are indented. A line of dots stands for the middle of a long traceback.
  const afterFrames = last.slice(last.findLastIndex((line) => line.startsWith('  File "')) + 1);
  const start = afterFrames.findIndex((line) => /^\S/.test(line));
  const before = cause.slice(0, cause.indexOf(TRACEBACK));
  return start < 0 ? cause : before + afterFrames.slice(start).join("\n");
}

/** @type {(props: {cause: string}) => any} */
export function Cause({ cause }) {
  const first = headline(cause);
  const rest = html`<details><summary>Traceback</summary><pre>${cause}</pre></details>`;
  return html`<div class="cause"><pre>${first}</pre>${first !== cause && rest}</div>`;
}

/** Each cause once, with the clients that had it. @type {(props: {failures: Record<string, string>}) => any} */
export function Failures({ failures }) {
  const groups = new Map();
  for (const [client, cause] of Object.entries(failures)) {
    groups.set(cause, [...(groups.get(cause) ?? []), client]);
  }
  const group = ([cause, clients]) =>
    html`<div class="failure" key=${clients[0]}><b>${listed(clients)}</b><${Cause} cause=${cause} /></div>`;
  return [...groups].slice(0, 10).map(group);
}
