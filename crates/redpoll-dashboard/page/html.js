// Templates, and the small components that several parts use. Values in a template become text, never markup.

import htm from "./vendor/htm.js";
import { Component, h } from "./vendor/preact.js";

export const html = htm.bind(h);

/** The value of a colour in `style.css`. @type {(name: string) => string} */
export const colour = (name) =>
  getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

/** @type {(props: {kind: string, children?: any}) => any} */
export const Tag = ({ kind, children }) =>
  html`<span class="tag ${kind}">${children ?? kind}</span>`;

/** The sample of a run's line. @type {(props: {pen: import("./view.js").Pen}) => any} */
export const Swatch = ({ pen }) =>
  html`<i class="swatch" style=${{ borderTop: `4px ${pen.isDashed ? "dotted" : "solid"} ${pen.colour}` }} />`;

/** Has `draw` show the first of `items`, and more of them on request. */
export class FirstItems extends Component {
  state = { count: 50 };

  /** @param {{items: any[], draw: (items: any[]) => any}} props */
  render({ items, draw }) {
    const { count } = this.state;
    const more = html`<button onClick=${() => this.setState({ count: count + 1000 })}>
      Show more of the other ${(items.length - count).toLocaleString("en")}
    </button>`;
    return [draw(items.slice(0, count)), items.length > count && more];
  }
}
