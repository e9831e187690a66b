// The parts that every page is made of.

/** @import { Child } from "./dom.js" */
/** @import { AuditEntry, Cluster, Party, Row, Session } from "./model.js" */
import { formValues, h } from "./dom.js";
import { count, utc, words } from "./format.js";

/**
 * What a page is told of its address and its user.
 * @typedef {object} Visit
 * @property {string} path
 * @property {string} id The path's second part.
 * @property {Record<string, string>} query
 * @property {Session} session
 * @property {() => void} refresh
 */

export const PAGE_SIZE = 50;

/** @type {Record<string, string>} */
const TONES = {
  open: "info",
  undecided: "info",
  leader: "info",
  committed: "good",
  rolling_back: "warn",
  undoing: "warn",
  confirming: "warn",
  retrying: "warn",
  long_open: "warn",
  waiting: "warn",
  stopped: "bad",
  in_doubt: "bad",
  no_service: "bad",
  unreachable: "bad",
};

/** @param {string} state */
export const badge = (state) => h(`span.badge.${TONES[state] ?? ""}`, {}, words(state));

/** @param {Child} text */
export const muted = (text) => h("span.muted", {}, text);

/** @param {Child} text */
export const empty = (text) => h("p.empty", {}, text);

/**
 * @param {"bad" | "warn" | "info"} tone
 * @param {string} title
 * @param {Child[]} body
 */
export function notice(tone, title, ...body) {
  const role = tone === "info" ? "status" : "alert";
  return h(`div.notice.${tone}`, { role, "data-key": title }, h("strong", {}, title), ...body);
}

/**
 * @param {string} title
 * @param {Child} aside
 * @param {Child[]} body
 */
export function card(title, aside, ...body) {
  const header = h("header", {}, h("h2", {}, title), h("div.aside", {}, aside));
  return h("section.card", { "aria-label": title, "data-key": title }, header, ...body);
}

/**
 * @template T
 * @param {T[]} items
 * @param {[title: string, cell: (item: T) => Child, style?: string][]} columns
 * @param {Child} whenEmpty
 * @param {(item: T) => string} [key] Keeps the keyboard on an item while others come and go.
 */
export function table(items, columns, whenEmpty, key) {
  if (!items.length) return empty(whenEmpty);
  const titles = columns.map(([title, , style = ""]) => h(`th.${style}`, { scope: "col" }, title));
  const rows = items.map((item) =>
    h("tr", { "data-key": key?.(item) }, columns.map(([, cell, style = ""]) => h(`td.${style}`, {}, cell(item)))),
  );
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows)));
}

/**
 * @param {string} path
 * @param {Record<string, string>} query
 */
export function href(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return given.size ? `#/${path}?${given}` : `#/${path}`;
}

/**
 * @param {string} xid
 * @param {Child} text
 */
export const transactionLink = (xid, text) => h("a", { href: href(`transactions/${encodeURIComponent(xid)}`) }, text);

/**
 * Enough of an id to tell namesakes apart: the start of its lease, and its sequence number.
 * @param {string} xid
 */
const shortId = (xid) => h("code.muted", { title: xid }, `${xid.slice(0, 4)}…${xid.split("-")[1]}`);

/** @param {Party} who */
export function party({ xid, name, state }) {
  if (!xid) return muted("a write outside any transaction");
  return h("span.inline", {}, transactionLink(xid, name || xid), name && shortId(xid), state && state !== "open" && badge(state));
}

/** @param {Row} row */
export function rowName({ table, label, key }) {
  const which = label ? h("code", {}, label) : key ? h("code.muted", {}, `#${key}`) : muted("key hidden");
  return h("span.inline", {}, h("span", {}, table), which);
}

/**
 * A form whose fields live in the page's address, so that any view can be linked to.
 * @param {Visit} visit
 * @param {[name: string, label: string, options?: [value: string, text: string][]][]} fields
 */
export function filters({ path, query, refresh }, fields) {
  const controls = fields.map(([name, label, options]) => {
    const value = query[name] ?? "";
    const control = options
      ? h("select", { name }, options.map(([id, text]) => h("option", { value: id, selected: id === value }, text)))
      : h("input", { name, value, type: "search", autocomplete: "off", spellcheck: "false", placeholder: "Any" });
    return h("label", {}, h("span", {}, label), control);
  });
  /** @param {Event} event */
  const apply = (event) => {
    event.preventDefault();
    history.replaceState(null, "", href(path, formValues(event)));
    refresh();
  };
  return h("form.filters", { role: "search", "data-key": "filters", oninput: apply, onsubmit: apply }, controls);
}

/**
 * @param {Visit} visit
 * @param {number} total
 */
export function pager({ path, query }, total) {
  const offset = Number(query.offset) || 0;
  const end = Math.min(offset + PAGE_SIZE, total);
  /** @type {(text: string, to: number) => Element} */
  const step = (text, to) => h("a.button", { href: href(path, { ...query, offset: to > 0 ? String(to) : "" }) }, text);
  return [
    offset < end && `${count(offset + 1)}–${count(end)} of ${count(total)}`,
    offset > 0 && step("Previous", offset - PAGE_SIZE),
    end < total && step("Next", end),
  ];
}

/** @param {Cluster} cluster */
export function nodesCard({ id, nodes }) {
  const rows = table(
    nodes,
    [
      ["Node", (node) => node.id],
      ["Address", (node) => h("code", {}, node.address)],
      ["Role", (node) => badge(node.reachable === false ? "unreachable" : node.role)],
      ["Lag", (node) => (node.lag == null ? muted("–") : count(node.lag)), "number"],
    ],
    "This node has not joined a cluster yet.",
  );
  return card("Nodes", id && ["Cluster", h("code", {}, id)], rows);
}

/** @param {AuditEntry[]} entries */
export function auditTable(entries) {
  return table(
    entries,
    [
      ["When", (entry) => utc(entry.at_unix_ms), "tight"],
      ["Action", (entry) => words(entry.action), "tight"],
      ["On", (entry) => (entry.xid ? transactionLink(entry.xid, entry.subject || entry.xid) : entry.subject)],
      ["By", (entry) => entry.by || muted("not given")],
      ["Reason", (entry) => entry.reason, "wide"],
    ],
    "No admin has changed anything yet.",
    (entry) => String(entry.number),
  );
}
