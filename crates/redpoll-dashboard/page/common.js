// What all parts of the page use. Text gets into the page only as text nodes.

/** @type {(id: string) => HTMLElement} */
export const $ = (id) => document.getElementById(id);

/** @type {(tag: string, className: string, ...children: (Node | string)[]) => HTMLElement} */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export class Unauthorized extends Error {}

/** @type {(path: string, query?: object) => Promise<any>} */
export async function ask(path, query = {}) {
  const token = sessionStorage.getItem("token")?.replace(/[^!-~]/g, "");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { headers });
  if (response.status === 401) throw new Unauthorized(token ? "The token is wrong." : "");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @type {(name: string) => string} */
export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

/** About four digits. @type {(value: number | null) => string} */
export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

/** @type {(seconds: number) => string} */
export function span(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= (size > 1 ? 2 * size : 1)) ?? [1e-3, "ms"];
  return `${Number((seconds / size).toPrecision(seconds / size < 100 ? 2 : 3))} ${unit}`;
}

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(a: string, b: string) => number} */
export const byName = new Intl.Collator("en", { numeric: true }).compare;

const FIRST_ROWS = 50;

/**
 * Shows the first of `items` in `box`, and more on request.
 * @type {(box: HTMLElement, items: any[], draw: (items: any[]) => Node[]) => void}
 */
export function showSome(box, items, draw) {
  const count = Number(box.dataset.rows ?? FIRST_ROWS);
  box.replaceChildren(...draw(items.slice(0, count)));
  if (items.length <= count) return;
  const more = element("button", "", `Show more of the other ${(items.length - count).toLocaleString("en")}`);
  more.onclick = () => {
    box.dataset.rows = count + 1000;
    showSome(box, items, draw);
  };
  box.append(more);
}
