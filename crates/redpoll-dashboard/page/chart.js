// One metric's chart, with a line for each run, and below it the values under the pointer.

import { digitsFor, number } from "./format.js";
import { colour, html, Swatch } from "./html.js";
import { lonePoints, trace } from "./lines.js";
import { Component, createRef } from "./vendor/preact.js";
import { change, view } from "./view.js";

const HEIGHT = 170;
const FONT = "11px system-ui, sans-serif";
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) =>
  [1, 2, 5].map((step) => step * 10 ** power),
);
/** With more lines than this, their names would take more room than the chart. */
const MOST_NAMED = 3;
/** Has `uPlot.join` widen a gap over the rounds that only other lines have. It would bridge those. */
const WIDEN_GAPS = 2;

/**
 * `range` is the rounds to show. `limits` are drawn as level lines. A count starts at 0.
 * @typedef {object} ChartProps
 * @property {string} title
 * @property {import("./lines.js").Line[]} lines
 * @property {number[]} range
 * @property {boolean} isLog
 * @property {{isWhole?: boolean, format?: (value: number, digits: number) => string}} [count]
 * @property {{value: number, pen: import("./view.js").Pen}[]} limits
 * @property {string} version Changes whenever the chart must be drawn anew.
 */

/** The range of a linear axis for `values`, in their `unit`. @type {(values: number[], isCount: boolean) => number[]} */
function linearRange(values, isCount) {
  const [least, most] = [Math.min, Math.max].map((pick) =>
    values.reduce((a, b) => pick(a, b), values[0] ?? 0),
  );
  if (isCount) return [0, most * 1.1 || 1];
  const margin = most - least > 1e-11 ? (most - least) / 12 : Math.abs(most) / 10 || 1;
  return [least - margin, most + margin];
}

/** The least value must not lie on the edge, where half of its line would be cut off. */
const logRange = (_, least, most) => uPlot.rangeLog((least ?? 1) / 1.02, most ?? 10, 10, false);

/** Draws lone points, a cross for each value that has no place, and the limits. */
function drawExtras(plot, traces, limits, unit) {
  const { ctx, bbox } = plot;
  const size = 3 * uPlot.pxRatio;
  const stroke = (pen, dash, path) => {
    Object.assign(ctx, { strokeStyle: pen.colour, lineWidth: size / 2 });
    ctx.setLineDash(dash);
    ctx.stroke(new Path2D(path));
  };
  const x = (round) => plot.valToPos(round, "x", true);
  const y = (value) => plot.valToPos(value / unit, "y", true);
  ctx.save();
  for (const { pen, points, marks } of traces) {
    const dot = ([round, value]) =>
      `M${x(round)},${y(value) - size / 2}a${size / 2},${size / 2} 0 1 0 0.01,0`;
    const cross = ({ round, isLow }) =>
      `M${x(round) - size},${bbox.top + (isLow ? bbox.height - 2 * size : 0)}l${2 * size},${2 * size}m0,${-2 * size}l${-2 * size},${2 * size}`;
    stroke(pen, [], [...lonePoints(points).map(dot), ...marks.map(cross)].join(""));
  }
  for (const { value, pen } of limits)
    stroke(pen, [2 * size, size], `M${bbox.left},${y(value)}h${bbox.width}`);
  ctx.restore();
}

export class Chart extends Component {
  box = createRef();
  /** The round under the pointer, and the name of the nearest line. */
  state = { pointed: null };
  isInSight = false;

  componentDidMount() {
    // Only the charts in sight are drawn, since there can be hundreds.
    const onSight = (entries) => {
      this.isInSight = entries.at(-1).isIntersecting;
      this.draw();
    };
    const sight = new IntersectionObserver(onSight, { rootMargin: "600px" });
    this.observers = [sight, new ResizeObserver(() => this.draw())];
    for (const observer of this.observers) observer.observe(this.box.current);
  }

  componentDidUpdate() {
    this.draw();
  }

  componentWillUnmount() {
    for (const observer of this.observers) observer.disconnect();
    this.plot?.destroy();
  }

  format(value, digits) {
    return (Number.isFinite(value) ? (this.props.count?.format ?? number) : number)(value, digits);
  }

  draw() {
    const { lines, range, isLog, limits, count, version } = this.props;
    const width = this.box.current?.clientWidth;
    if (!this.isInSight || !width || this.drawn === `${version} ${width}`) return;
    this.drawn = `${version} ${width}`;
    this.traces = lines.map((line) => ({ ...line, ...trace(line, range, isLog) }));
    const values = this.traces.flatMap(({ points }) =>
      points.map(([, value]) => value).filter((value) => value != null),
    );
    values.push(...limits.map(({ value }) => value));
    // uPlot labels only axes of ordinary sizes, and a client can send any number.
    const largest = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    this.unit =
      isLog || count?.isWhole ? 1 : Number(`1e${Math.floor(Math.log10(largest || 1))}`) || largest;
    this.yRange = linearRange(
      values.map((value) => value / this.unit),
      Boolean(count),
    );
    const columns = ({ points }) => [
      points.map(([round]) => round),
      points.map(([, value]) => value && value / this.unit),
    ];
    const data = uPlot.join(
      this.traces.map(columns),
      lines.map(() => [0, WIDEN_GAPS]),
    );

    // A plot that stays keeps the pointer and a drag that is under way.
    const shape = JSON.stringify([lines.map(({ pen }) => pen), isLog, width]);
    if (shape === this.shape) return this.plot.setData(data);
    this.plot?.destroy();
    [this.shape, this.plot] = [shape, new uPlot(this.options(width), data, this.box.current)];
    Object.assign(this.plot.over, {
      onpointerdown: (event) => {
        this.pressedAt = event.offsetX;
      },
      onpointermove: (event) => this.setState({ pointed: this.nearest(event) }),
      onpointerleave: () => this.setState({ pointed: null }),
      onpointerup: (event) => {
        const point = Math.abs(event.offsetX - this.pressedAt) < 4 && this.nearest(event);
        if (point) change({ of: point.name, round: point.round });
      },
      // The clicks of a double click have chosen a round, which is undone.
      onmousedown: ({ detail }) => {
        if (detail === 1) this.roundBefore = { of: view.of, round: view.round };
      },
      ondblclick: () => change({ from: null, to: null, ...this.roundBefore }),
    });
  }

  options(width) {
    const { lines, isLog, count } = this.props;
    const axis = {
      stroke: colour("quiet"),
      grid: { stroke: colour("rule"), width: 1 },
      ticks: { show: false },
      font: FONT,
    };
    const labels = (_, ticks) => {
      const digits = digitsFor(
        ticks.filter((tick) => tick != null).map((tick) => tick * this.unit),
      );
      return ticks.map((tick) => (tick == null ? "" : this.format(tick * this.unit, digits)));
    };
    const size = (_, texts) => 16 + 6.5 * Math.max(4, ...(texts ?? []).map((text) => text.length));
    const zoom = (plot) => {
      const { left, width } = plot.select;
      const [from, to] = [left, left + width].map((at) => Math.round(plot.posToVal(at, "x")));
      plot.setSelect({ width: 0, height: 0 }, false);
      if (to > from) change({ from, to });
    };
    const xRange = () => {
      const [from, to] = this.props.range;
      return from < to ? [from, to] : [from - 1, from + 1];
    };
    return {
      width,
      height: HEIGHT,
      scales: {
        x: { time: false, range: xRange },
        y: isLog ? { distr: 3, range: logRange } : { range: () => this.yRange },
      },
      axes: [
        { ...axis, size: 24, incrs: WHOLE_STEPS },
        { ...axis, size, values: labels, ...(count?.isWhole && { incrs: WHOLE_STEPS }) },
      ],
      series: [
        {},
        ...lines.map(({ pen }) => ({
          stroke: pen.colour,
          width: 1.75,
          dash: pen.isDashed ? [5, 4] : [],
          points: { show: false },
        })),
      ],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 4 } },
      hooks: {
        setSelect: [zoom],
        draw: [(plot) => drawExtras(plot, this.traces, this.props.limits, this.unit)],
      },
    };
  }

  /** The run and the round of the point that is nearest to the pointer. */
  nearest({ offsetX, offsetY }) {
    const { plot, unit } = this;
    const candidates = this.traces.flatMap(({ name, values, points, marks }) => {
      const gap = ([round]) => Math.abs(plot.valToPos(round, "x") - offsetX);
      const recorded = points.filter(([round]) => values.has(round));
      if (!recorded.length) return [];
      const [round, value] = recorded.reduce((best, point) =>
        gap(point) < gap(best) ? point : best,
      );
      const edge = marks.find((mark) => mark.round === round)?.isLow ? plot.over.clientHeight : 0;
      const y = value == null ? edge : plot.valToPos(value / unit, "y");
      return [{ name, round, distance: Math.hypot(gap([round]), y - offsetY) }];
    });
    return candidates.sort((a, b) => a.distance - b.distance)[0] ?? null;
  }

  /** Each line's value in the pointer's round, or else its last value, which then names its own round. */
  readout() {
    const [{ lines, range }, { pointed }] = [this.props, this.state];
    const lastOf = ({ values }) =>
      [...values.keys()].findLast((round) => round >= range[0] && round <= range[1]);
    const rounds = lines.map((line) => pointed?.round ?? lastOf(line));
    const latest = Math.max(...rounds.filter((round) => round != null));
    const values = lines.map((line, index) => line.values.get(rounds[index]));
    const neighbours = lines.map((line, index) => line.values.get(rounds[index] - 1));
    const digits = Math.min(digitsFor([...values, ...neighbours]), 12);
    const entry = ({ name, label, pen }, index) => {
      const isNamed = lines.length <= MOST_NAMED || name === pointed?.name;
      const when = rounds[index] < latest ? ` (round ${rounds[index]})` : "";
      return html`<span key=${name} class="value" title=${name}>
        <${Swatch} pen=${pen} />${isNamed && html`<span class="label">${label} </span>`}<b>${this.format(values[index], digits)}</b>${when}
      </span>`;
    };
    return html`<span class="quiet">${Number.isFinite(latest) ? `round ${latest}` : "not in these rounds"}</span>${lines.map(entry)}`;
  }

  /** @param {ChartProps} props */
  render({ title }) {
    return html`<div class="chart" data-title=${title}>
      <h3>${title}</h3>
      <div ref=${this.box} style=${{ height: `${HEIGHT}px` }} />
      <div class="readout">${this.readout()}</div>
    </div>`;
  }
}
