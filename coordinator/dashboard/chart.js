// A small time-series chart. The newest point is at the right edge.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { card } from "./widgets.js";

/** @typedef {{ name: string, tone: string, points: (number | null)[] }} Series */
/** @typedef {(highest: number) => { marks: number[], share: (value: number) => number }} Scale */

const HEIGHT = 100;
const RECENT_POINTS = 5;

/** @type {Scale} */
export function linear(highest) {
  const magnitude = 10 ** Math.floor(Math.log10(highest));
  const top = magnitude * ([1, 2, 4, 6, 8].find((step) => step * magnitude >= highest) ?? 10);
  return { marks: [top, top / 2, 0], share: (value) => value / top };
}

/**
 * For latencies, where one lock wait would flatten everything else.
 * @type {Scale}
 */
export function logarithmic(highest) {
  const decades = Math.max(2, Math.ceil(Math.log10(highest)));
  const marks = Array.from({ length: decades + 1 }, (_, index) => 10 ** (decades - index));
  return { marks, share: (value) => Math.log10(Math.max(1, value)) / decades };
}

/**
 * @param {string} title
 * @param {Series[]} series
 * @param {{ stepMs: number, scale: Scale, spell: (value: number) => string }} axes
 */
export function chart(title, series, { stepMs, scale, spell }) {
  const width = Math.max(1, ...series.map(({ points }) => points.length - 1));
  const { marks, share } = scale(Math.max(1, ...series.flatMap(({ points }) => points.map((point) => point ?? 0))));
  /** @param {number} value */
  const y = (value) => (HEIGHT * (1 - share(value))).toFixed(1);
  const grid = marks.map((mark) => h("line.grid", { x1: 0, x2: width, y1: y(mark), y2: y(mark) }));
  const lines = series.flatMap(({ tone, points }) => {
    const { line, area } = trace(points, y);
    return [series.length === 1 && h(`path.area.${tone}`, { d: area }), h(`path.line.${tone}`, { d: line })];
  });
  const legend = series.map(({ name, tone, points }) => {
    const recent = points.slice(-RECENT_POINTS).filter((point) => point != null);
    const median = recent.sort((a, b) => a - b)[recent.length >> 1];
    return h(`span.legend.${tone}`, {}, name, h("b", {}, median == null ? "–" : spell(median)));
  });
  const span = duration((width + 1) * stepMs);
  const box = { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none" };
  const plot = h(
    "div.chart",
    {},
    h("div.y", {}, marks.map((mark) => h("span", {}, spell(mark)))),
    h("svg", { ...box, role: "img", "aria-label": `${title} over the last ${span}` }, grid, lines),
    h("div.x", {}, h("span", {}, `${span} ago`), h("span", {}, "now")),
  );
  return card(title, legend, plot);
}

/**
 * A missing point leaves a gap; one between two gaps is a dot.
 * @param {(number | null)[]} points
 * @param {(value: number) => string} y
 */
function trace(points, y) {
  let [line, area] = ["", ""];
  points.forEach((point, x) => {
    if (point == null) return;
    const isFirst = points[x - 1] == null;
    line += isFirst ? `M${x} ${y(point)}h0` : `L${x} ${y(point)}`;
    area += `${isFirst ? `M${x} ${HEIGHT}` : ""}L${x} ${y(point)}${points[x + 1] == null ? `V${HEIGHT}Z` : ""}`;
  });
  return { line, area };
}
