// The settings of the ticked runs side by side, with those that differ first.

import { byName, listed, shortNames } from "./format.js";
import { html, Swatch } from "./html.js";
import { penOf } from "./view.js";

/** The settings that are shown even if the runs agree on them, beside the config. */
const MAIN = [
  "strategy",
  "seed",
  "clients",
  "secure",
  "privacy",
  "compress",
  "compress_down",
  "asynchronous",
];

/** The names of all settings of `runs`, the main ones first. @type {(runs: object[]) => string[]} */
export function settingNames(runs) {
  const names = new Set(runs.flatMap((run) => Object.keys(run.settings)));
  const main = MAIN.filter((name) => names.delete(name));
  return [...main, ...[...names].sort(byName)];
}

const isWithheld = (run, name) => run.is_private && name === "clients";
const hasSettings = (run) => run.settings.seed != null;

/** A setting that can't be read, or is withheld, differs from none. @type {(runs: object[], name: string) => boolean} */
export const differs = (runs, name) =>
  new Set(
    runs
      .filter((run) => hasSettings(run) && !isWithheld(run, name))
      .map((run) => run.settings[name]),
  ).size > 1;

/** @type {(props: {runs: object[]}) => any} */
export function Settings({ runs: ticked }) {
  const runs = ticked.filter(hasSettings);
  const names = settingNames(runs);
  const different = names.filter((name) => differs(runs, name));
  const same = names.filter(
    (name) => !different.includes(name) && !runs.some((run) => isWithheld(run, name)),
  );
  const isMain = (name) => MAIN.includes(name) || name.startsWith("config.");
  const shared = (name) =>
    html`<span key=${name} class="setting"><span class="quiet">${name}</span> ${runs.find((run) => run.settings[name] != null).settings[name]}</span>`;
  const labels = shortNames(runs.map((run) => run.name));
  const row = (run, index) => html`<tr key=${run.name}>
    <th title=${run.name}><${Swatch} pen=${penOf(run.name)} /> ${labels[index]}</th>
    ${different.map((name) => html`<td>${isWithheld(run, name) ? "withheld" : (run.settings[name] ?? "–")}</td>`)}
  </tr>`;
  const table = html`<div class="scroll"><table id="differences">
    <thead><tr><th>What differs</th>${different.map((name) => html`<th>${name}</th>`)}</tr></thead>
    <tbody>${runs.map(row)}</tbody>
  </table></div>`;
  return html`<section id="settings" hidden=${!names.length}>
    <h2>Settings</h2>
    ${different.length > 0 && table}
    <p class="shared">${runs.length > 1 && html`<b class="setting">The same in these:</b>`}${same.filter(isMain).map(shared)}</p>
    ${runs.length < ticked.length && html`<p class="quiet">No settings can be read of ${listed(ticked.filter((run) => !hasSettings(run)).map((run) => run.name))}.</p>`}
    <details><summary>More</summary><p class="shared">${same.filter((name) => !isMain(name)).map(shared)}</p></details>
  </section>`;
}
