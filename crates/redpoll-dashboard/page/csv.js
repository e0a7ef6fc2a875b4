// Saves a table as a CSV file in which a spreadsheet takes no text for a formula.

/**
 * A spreadsheet runs a cell that starts with one of = + - @, unless an apostrophe comes first. Where it
 * expects semicolons or tabs between cells, a cell can also start in the middle of a text.
 * @type {(text: string) => string}
 */
const withoutFormulas = (text) => text.replace(/(^|[;\t\r\n])(?=[\s"]*[-=+@＝＋－＠])/g, "$1'");

/** @type {(value: string | number | null | undefined) => string} */
function cell(value) {
  if (typeof value !== "string") return String(value ?? "");
  return `"${withoutFormulas(value).replaceAll('"', '""')}"`;
}

/** @type {(name: string, rows: (string | number | null)[][]) => void} */
export function download(name, rows) {
  const lines = rows.map((row) => `${row.map(cell).join(",")}\r\n`);
  // Without the byte-order mark, Excel does not read the file as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
