// Says how a run stands: its state, its round, its privacy budget, and what it waits for or has failed of.

import { Cause, Failures } from "./failures.js";
import { epsilon, listed, number } from "./format.js";
import { html, Tag } from "./html.js";

const SECURE_PHASES = { mask: "masking", open: "opening" };
const OBSTACLES = { approval: "not approved", code: "other code", terms: "refuses the terms" };
const KILLED =
  "Its process ended without a word: it was killed, it crashed, or its machine went down.";

/** @type {(run: object) => string} */
export const stateOf = (run) => (run.error && !run.live ? "damaged" : run.state);

/** @type {(run: object) => string} */
export function progress({ round, last_round: last, error }) {
  if (error) return "";
  return round == null && last == null
    ? "no round yet"
    : `round ${round ?? 0}${last == null ? "" : ` of ${last}`}`;
}

/** @type {(props: {run: object}) => any} */
export function Budget({ run: { epsilon: spent, epsilon_budget: budget } }) {
  if (budget == null) return spent != null && `ε ${epsilon(spent)}`;
  return html`ε ${epsilon(spent ?? 0)} of ${number(budget, 7)} <meter max=${budget} value=${spent ?? 0} />`;
}

/** What a running run is doing. @type {(run: object) => string} */
function activity({ live: { round, phase, done, calls, out }, settings }) {
  const name = SECURE_PHASES[phase] ?? phase;
  const waiting = out.length ? `; waiting for ${listed(out, calls - done)}` : "";
  return `${settings.secure ? "secure " : ""}round ${round}: ${name} ${done}/${calls}${waiting}`;
}

/** @type {(props: {run: object}) => any} */
function Running({ run }) {
  if (run.is_private) {
    return html`<p class="quiet">This run is private, so only its log says which sites it is waiting for.</p>`;
  }
  const { calls, notice, retry, failures, obstacles } = run.live;
  const obstacle = ([name, [kind, cause]]) =>
    html`<p key=${name} class="obstacle"><b>${name}</b> <${Tag} kind="warning">${OBSTACLES[kind]}<//> (${cause})</p>`;
  const isNews = notice && !(retry && notice.includes(retry[1]));
  return html`
    ${calls > 0 && html`<p>${activity(run)}</p>`}
    ${isNews && html`<p>${notice}</p>`}
    ${retry && html`<p><${Tag} kind="warning">tried again<//> Try ${retry[0]} has failed: ${retry[1]}</p>`}
    ${Object.entries(obstacles).map(obstacle)}
    <${Failures} failures=${failures} count=${run.live.failure_count} />`;
}

/** Whether `Details` has anything to say. @type {(run: object) => boolean} */
export const hasDetails = ({ error, cause, state }) =>
  Boolean(error || cause) || ["running", "failed", "killed"].includes(state);

/** @type {(props: {run: object}) => any} */
export function Details({ run }) {
  const { error, state, cause, failures, live } = run;
  const failed = cause
    ? html`<${Cause} cause=${cause} />`
    : html`<p>Privacy withholds the cause. The run's log has it.</p>`;
  return html`
    ${error && html`<p class="error">${error}</p>`}
    ${live && html`<${Running} run=${run} />`}
    ${state === "killed" && html`<p>${KILLED}</p>`}
    ${state === "failed" ? failed : cause && html`<p>${cause}</p>`}
    <${Failures} failures=${failures} count=${run.failure_count} />`;
}
