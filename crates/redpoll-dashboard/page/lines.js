// Turns a run's column of values into a line to draw, with its gaps, and marks for what has no place on the axis.

/**
 * `values` has each round that has recorded one, NaN included.
 * @typedef {{name: string, label: string, pen: import("./view.js").Pen, values: Map<number, number>}} Line
 */

/** uPlot can't draw a logarithmic axis beyond these. */
const LOG_RANGE = [1e-20, 1e20];

/** @type {(rounds: number[], column: (number | null)[]) => Map<number, number>} */
export const valuesByRound = (rounds, column) =>
  new Map(
    rounds.map((round, index) => [round, column[index]]).filter(([, value]) => value != null),
  );

/** The most common distance between `rounds`, such as a run's `evaluate_every`. @type {(rounds: number[]) => number} */
function usualStep(rounds) {
  const counts = new Map();
  for (let index = 1; index < rounds.length; index++) {
    const step = rounds[index] - rounds[index - 1];
    counts.set(step, (counts.get(step) ?? 0) + 1);
  }
  return [...counts].sort((a, b) => b[1] - a[1] || a[0] - b[0])[0]?.[0] ?? 1;
}

/**
 * The part of `line` from round `from` to `to`. In `points`, a value of null breaks the line. `marks` are the
 * rounds whose values can't be drawn: NaN at the top, and those below a logarithmic axis at the bottom.
 * @type {(line: Line, range: number[], isLog: boolean) => {points: any[][], marks: {round: number, isLow: boolean}[]}}
 */
export function trace({ values }, [from, to], isLog) {
  const [points, marks, step] = [[], [], usualStep([...values.keys()])];
  for (const [round, value] of values) {
    if (round < from || round > to) continue;
    const isLow = isLog && value < LOG_RANGE[0];
    const isDrawn = Number.isFinite(value) && !isLow && !(isLog && value > LOG_RANGE[1]);
    const before = points.at(-1)?.[0];
    if (round - before > step) points.push([before + 0.5, null]);
    points.push([round, isDrawn ? value : null]);
    if (!isDrawn) marks.push({ round, isLow });
  }
  return { points, marks };
}

/** The points that have no neighbour, and so no line. @type {(points: any[][]) => any[][]} */
export const lonePoints = (points) =>
  points.filter(
    ([, value], index) =>
      value != null && (points[index - 1]?.[1] ?? points[index + 1]?.[1]) == null,
  );
