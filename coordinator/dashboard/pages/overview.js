// What needs attention, how traffic is doing, and whether the nodes and the databases are there.

/** @import { Cluster, Database, Overview, Page } from "../model.js" */
/** @import { Visit } from "../widgets.js" */
import { get } from "../api.js";
import { chart, linear, logarithmic } from "../chart.js";
import { confirmAction } from "../dialog.js";
import { h } from "../dom.js";
import { count, duration, plural, sentence } from "../format.js";
import { badge, card, href, muted, nodesCard, notice, party, table } from "../widgets.js";

/** @param {Visit} visit */
export async function overviewPage(visit) {
  /** @type {[Overview, Cluster, Page<Database>]} */
  const [overview, cluster, databases] = await Promise.all([get("overview"), get("cluster"), get("databases")]);
  const down = cluster.nodes.filter((node) => node.reachable === false).map((node) => node.id);
  return () => [
    h("h1.unseen", {}, "Overview"),
    down.length > 0 && notice("warn", `The leader can't reach node ${down.join(" or ")}.`),
    tiles(overview),
    attention(overview),
    charts(overview),
    h("div.columns.lopsided", {}, databasesCard(databases.items, visit), nodesCard(cluster)),
  ];
}

/** @param {Overview} overview */
function tiles({ counts }) {
  /** @type {(label: string, value: number, link: string, tone?: string) => Element} */
  const tile = (label, value, link, tone = "") =>
    h(`a.tile.${value ? tone : ""}`, { href: link }, h("span", {}, label), h("b", {}, count(value)));
  return h(
    "div.tiles",
    {},
    tile("Open", counts.open, href("transactions", { state: "open" })),
    tile("Rolling back", counts.rolling_back, href("transactions", { state: "rolling_back" })),
    tile("Stopped", counts.stopped, href("transactions", { state: "stopped" }), "bad"),
    counts.in_doubt > 0 && tile("In doubt", counts.in_doubt, href("transactions", { state: "in_doubt" }), "bad"),
    tile("Locks held", counts.locks, href("locks")),
    tile("Waiting for locks", counts.waiters, href("locks")),
  );
}

/** @param {Overview} overview */
function attention({ attention: { total, items } }) {
  const rows = table(
    items,
    [
      ["Problem", ({ kind }) => badge(kind), "tight"],
      ["Transaction", ({ transaction }) => party({ ...transaction, state: null })],
      ["Why", ({ detail }) => sentence(detail), "wide"],
      ["Locks", ({ transaction }) => count(transaction.locks), "number"],
      ["Blocks", ({ transaction }) => count(transaction.blocking), "number"],
      ["Age", ({ transaction }) => duration(transaction.age_ms), "number"],
    ],
    "Nothing is stuck.",
    ({ transaction }) => transaction.xid,
  );
  return card("Needs attention", total > items.length && `The first ${items.length} of ${count(total)}`, rows);
}

/** @param {Overview} overview */
function charts({ samples, sample_ms }) {
  /** @param {"committed" | "rolled_back"} outcome */
  const perSecond = (outcome) => samples.map((sample) => sample && (sample[outcome] * 1000) / sample_ms);
  /** @param {number} value */
  const rate = (value) => `${value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 })}/s`;
  const rates = { stepMs: sample_ms, scale: linear, spell: rate };
  const latencies = [
    { name: "p50", tone: "info", points: samples.map((sample) => sample && sample.p50_ms) },
    { name: "p99", tone: "extra", points: samples.map((sample) => sample && sample.p99_ms) },
  ];
  return h(
    "div.columns",
    {},
    chart("Commits", [{ name: "recent", tone: "good", points: perSecond("committed") }], rates),
    chart("Rollbacks", [{ name: "recent", tone: "warn", points: perSecond("rolled_back") }], rates),
    chart("Begin to decision", latencies, { stepMs: sample_ms, scale: logarithmic, spell: duration }),
  );
}

/**
 * @param {Database[]} databases
 * @param {Visit} visit
 */
function databasesCard(databases, visit) {
  const rows = table(
    databases,
    [
      ["Database", ({ id, label }) => h("a", { href: href("transactions", { database: id }), title: id }, label)],
      ["Attached services", (database) => services(database, visit), "wide"],
      ["Transactions", (database) => count(database.transactions), "number"],
      ["Locks", (database) => count(database.locks), "number"],
    ],
    "No service has attached a database yet.",
    ({ id }) => id,
  );
  return card("Databases", null, rows);
}

/**
 * @param {Database} database
 * @param {Visit} visit
 */
function services(database, { session, refresh }) {
  const names = database.services.map(({ name, role, writable, instances }) =>
    h("span", { title: role && `Role ${role}` }, name, instances > 1 && muted(` ×${instances}`), !writable && muted(" read-only")),
  );
  const orphaned = !database.services.some(({ writable }) => writable);
  const abandon = () =>
    confirmAction({
      title: `Abandon ${database.label}?`,
      preview: [
        h("p", {}, "Do this only if the database is gone for good. If it comes back, it keeps writes that were rolled back everywhere else."),
        h("p", {}, `${plural(database.transactions, "transaction")} will end without restoring its rows, and ${plural(database.locks, "lock")} will be freed.`),
      ],
      verb: "Abandon database",
      destructive: true,
      path: `databases/${encodeURIComponent(database.id)}/abandon`,
      after: refresh,
    });
  return h(
    "span.inline",
    {},
    names,
    orphaned && badge("no_service"),
    orphaned && muted(database.awaiting_undo ? `Holds up ${plural(database.awaiting_undo, "rollback")}` : "A rollback would wait"),
    database.unsettled && h("span.badge.bad", {}, "Takes no writes until its undo records are settled"),
    orphaned && session.role === "admin" && h("button.small", { onclick: abandon }, "Abandon…"),
  );
}
