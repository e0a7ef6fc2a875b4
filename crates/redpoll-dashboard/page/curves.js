// Fetches each ticked run's numbers, and afterwards only the rounds that are new.

import { ask, NoAccess } from "./api.js";

/**
 * Each column has a value for each of `rounds`: a number, NaN, or null if the round lacks it.
 * @typedef {{stamp: string, rounds: number[], metrics: Map<string, any[]>, counts: Map<string, any[]>}} Curves
 */

/** By the run's name: its curves, or the `error` of its history. @type {Map<string, Curves & {error?: string}>} */
export const curves = new Map();

const NONE = { rounds: [], metrics: new Map(), counts: new Map() };

/** @type {(old: Curves, more: object) => Curves} */
function extended(old, more) {
  const columns = (kind) => {
    const added = new Map(Object.entries(more[kind]));
    const column = (name) => [
      ...(old[kind].get(name) ?? old.rounds.map(() => null)),
      ...(added.get(name) ?? more.rounds.map(() => null)).map((it) =>
        it === "NaN" ? Number.NaN : it,
      ),
    ];
    const names = new Set([...old[kind].keys(), ...added.keys()]);
    return new Map([...names].map((name) => [name, column(name)]));
  };
  const rounds = [...old.rounds, ...more.rounds];
  return { stamp: more.stamp, rounds, metrics: columns("metrics"), counts: columns("counts") };
}

/** @type {(run: object) => Promise<void>} */
async function catchUp({ name, stamp }) {
  const old = curves.get(name) ?? NONE;
  if (old.stamp === stamp) return;
  try {
    const more = await ask("curves", { run: name, after: old.stamp ?? "" });
    curves.set(name, extended(more.is_whole ? NONE : old, more));
  } catch (error) {
    if (error instanceof NoAccess) return;
    curves.set(name, { ...NONE, error: error.message });
  }
}

/** Brings `curves` up to `runs`. It must not be called again before it has ended. @type {(runs: object[]) => Promise<void>} */
export async function fetchCurves(runs) {
  const wanted = new Set(runs.map((run) => run.name));
  for (const name of [...curves.keys()].filter((name) => !wanted.has(name))) curves.delete(name);
  await Promise.all(runs.map(catchUp));
}
