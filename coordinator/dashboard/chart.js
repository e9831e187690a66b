// A small time-series chart. The newest point is at the right edge.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { card } from "./widgets.js";

/** @typedef {{ name: string, tone: string, points: (number | null)[] }} Series */

const HEIGHT = 100;
const RECENT_POINTS = 5;

/**
 * @param {string} title
 * @param {Series[]} series
 * @param {number} stepMs
 * @param {(value: number) => string} spell
 */
export function chart(title, series, stepMs, spell) {
  const width = Math.max(1, ...series.map(({ points }) => points.length - 1));
  const top = roundUp(Math.max(1, ...series.flatMap(({ points }) => points.map((point) => point ?? 0))));
  const grid = [0, HEIGHT / 2, HEIGHT].map((y) => h("line.grid", { x1: 0, x2: width, y1: y, y2: y }));
  const lines = series.flatMap(({ tone, points }) => {
    const line = trace(points, top);
    const filled = series.length === 1 && line;
    return [
      filled && h(`path.area.${tone}`, { d: `${line}V${HEIGHT}H0Z` }),
      h(`path.line.${tone}`, { d: line }),
    ];
  });
  const legend = series.map(({ name, tone, points }) => {
    const recent = points.slice(-RECENT_POINTS).filter((point) => point != null);
    const now = recent.length ? spell(recent.reduce((sum, point) => sum + point) / recent.length) : "–";
    return h(`span.legend.${tone}`, {}, name, h("b", {}, now));
  });
  const span = duration((width + 1) * stepMs).replace(" 0 s", "");
  const box = { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none" };
  const plot = h(
    "div.chart",
    {},
    h("div.y", {}, [top, top / 2, 0].map((value) => h("span", {}, spell(value)))),
    h("svg", { ...box, role: "img", "aria-label": `${title} over the last ${span}` }, grid, lines),
    h("div.x", {}, h("span", {}, `${span} ago`), h("span", {}, "now")),
  );
  return card(title, legend, plot);
}

/**
 * A missing point leaves a gap; one between two gaps is a dot.
 * @param {(number | null)[]} points
 * @param {number} top
 */
function trace(points, top) {
  return points
    .map((point, x) => {
      if (point == null) return "";
      const at = `${x} ${(HEIGHT * (1 - point / top)).toFixed(1)}`;
      return points[x - 1] == null ? `M${at}h0` : `L${at}`;
    })
    .join("");
}

/** @param {number} value */
function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 4, 6, 8].find((step) => step * magnitude >= value) ?? 10);
}
