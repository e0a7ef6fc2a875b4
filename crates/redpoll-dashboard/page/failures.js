// Shows why something has failed: the exception first, and its traceback on request.

import { counted, listed } from "./format.js";
import { html } from "./html.js";

const TRACEBACK = "Traceback (most recent call last):";
/** The most causes, and the most clients for each. */
const MOST_SHOWN = 10;

/** What came before a traceback, and the exception that ends it. @type {(cause: string) => string} */
function headline(cause) {
  if (!cause.includes(TRACEBACK)) return cause;
  if (cause.includes(`Exception Group ${TRACEBACK}`)) {
    // A group's lines all start with a bar, and its frames are indented behind that.
    const exceptions = [...cause.matchAll(/^ +\| (\S.*)/gm)].map((match) => match[1]);
    return exceptions.filter((line) => !line.endsWith(TRACEBACK)).join("\n") || cause;
  }
  // Of chained exceptions, the last one follows the last frame that is indented least.
  const lines = cause.split("\n");
  const start = lines.findLastIndex((line) => line.startsWith('  File "'));
  const last = start < 0 ? cause.slice(cause.indexOf(TRACEBACK)).split("\n") : lines.slice(start);
  // That exception's text may quote tracebacks, as a failed round does of its clients.
  const exception = last.join("\n").replace(/^( *)File ".*\n(\1 .*\n)*/gm, "");
  return (
    cause.slice(0, cause.indexOf(TRACEBACK)) +
    exception.replace(/Traceback \(most recent call last\):\s*/g, "")
  );
}

/** @type {(props: {cause: string}) => any} */
export function Cause({ cause }) {
  const first = headline(cause);
  const rest = html`<details><summary>Traceback</summary><pre>${cause}</pre></details>`;
  return html`<div class="cause"><pre>${first}</pre>${first !== cause && rest}</div>`;
}

/**
 * Each cause once, with the first clients that had it. `count` is how many clients have failed in all.
 * @type {(props: {failures: Record<string, string>, count: number}) => any}
 */
export function Failures({ failures, count }) {
  const groups = new Map();
  for (const [client, cause] of Object.entries(failures)) {
    groups.set(cause, [...(groups.get(cause) ?? []), client].slice(0, MOST_SHOWN));
  }
  const shown = [...groups].slice(0, MOST_SHOWN);
  const others = count - shown.flatMap(([, clients]) => clients).length;
  const group = ([cause, clients]) =>
    html`<div class="failure" key=${clients[0]}><b>${listed(clients)}</b><${Cause} cause=${cause} /></div>`;
  return [shown.map(group), others > 0 && html`<p>And ${counted(others, "more client")}.</p>`];
}
