// Numbers, times and names as short texts.

/** The history keeps neither NaN nor an infinity, so the page can't tell them apart. */
const NOT_FINITE = "NaN/∞";

/** @type {(value: number | null | undefined, digits?: number) => string} */
export function number(value, digits = 4) {
  if (value == null) return "–";
  if (!Number.isFinite(value)) return NOT_FINITE;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) {
    return value
      .toExponential(digits - 1)
      .replace(/\.?0+e/, "e")
      .replace("e+", "e");
  }
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

/** The fewest digits, from four on, that tell `values` apart. @type {(values: number[]) => number} */
export function digitsFor(values) {
  const distinct = [...new Set(values.filter(Number.isFinite))];
  const errorAllowed = (Math.max(...distinct) - Math.min(...distinct)) / distinct.length / 20;
  const isClose = (digits) =>
    distinct.every((value) => Math.abs(Number(number(value, digits)) - value) <= errorAllowed);
  let digits = 4;
  while (distinct.length > 1 && digits < 15 && !isClose(digits)) digits++;
  return digits;
}

/** An ε is never shown lower than it is. @type {(value: number) => string} */
export const epsilon = (value) => number(Math.ceil(value * 1e4 - 1e-9) / 1e4, 8);

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  const units = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });
  const [unit, size] = units.find(([, size]) => seconds >= (size > 1 ? 2 * size : 1)) ?? [
    "ms",
    1e-3,
  ];
  return `${Number((seconds / size).toPrecision(seconds / size < 100 ? 2 : 3))} ${unit}`;
}

/** @type {(count: number, digits?: number) => string} */
export function bytes(count, digits = 3) {
  const power = Math.min(Math.max(Math.floor(Math.log10(count) / 3), 0), 4);
  return `${number(count / 1000 ** power, digits)}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** The first names, and how many more there are of `total`. @type {(names: string[], total?: number) => string} */
export function listed(names, total = names.length) {
  const first = names.slice(0, 10);
  return first.join(", ") + (total > first.length ? ` and ${total - first.length} more` : "");
}

/** @type {(a: string, b: string) => number} */
export const byName = new Intl.Collator("en", { numeric: true }).compare;

/** `names` without a long start that they share, up to a word's end. @type {(names: string[]) => string[]} */
export function shortNames(names) {
  const isShared = (start) => names.every((name) => name.startsWith(start) && name !== start);
  const ends = [...(names[0] ?? "").matchAll(/[-_/ ,]/g)].map((match) => match.index + 1);
  const cut = ends.findLast((end) => names.length > 1 && isShared(names[0].slice(0, end))) ?? 0;
  return names.map((name) => (cut > 12 ? `…${name.slice(cut)}` : name));
}
