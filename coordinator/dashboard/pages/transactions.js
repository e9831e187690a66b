// Open and recent transactions. The node filters and pages them, so the browser never holds more than a page.

/** @import { Database, Page, Summary } from "../model.js" */
/** @import { Visit } from "../widgets.js" */
import { get } from "../api.js";
import { h } from "../dom.js";
import { count, duration, words } from "../format.js";
import { PAGE_SIZE, badge, card, filters, muted, pager, table, transactionLink } from "../widgets.js";

/** @type {[string, string][]} */
const STATES = ["open", "rolling_back", "stopped", "in_doubt", "committed", "rolled_back"].map((state) => [state, words(state)]);
/** @type {[string, string][]} */
const AGES = [["", "Any"], ["1000", "1 second"], ["10000", "10 seconds"], ["60000", "1 minute"], ["3600000", "1 hour"]];

/**
 * @param {Page<Database>} databases
 * @returns {[string, string][]}
 */
export const databaseOptions = ({ items }) => [["", "Any"], ...items.map(({ id, label }) => /** @type {[string, string]} */ ([id, label]))];

/** @param {Visit} visit */
export async function transactionsPage(visit) {
  /** @type {[Page<Summary>, Page<Database>]} */
  const [{ total, items }, databases] = await Promise.all([
    get("transactions", { ...visit.query, limit: String(PAGE_SIZE) }),
    get("databases"),
  ]);
  return () => [
    h("h1", {}, "Transactions"),
    filters(visit, [
      ["id", "Id or trace id"],
      ["name", "Name"],
      ["service", "Service"],
      ["state", "State", [["", "Any"], ...STATES]],
      ["database", "Database", databaseOptions(databases)],
      ["min_age_ms", "Older than", AGES],
    ]),
    card(
      "Unfinished first, then the most recent",
      pager(visit, total),
      table(
        items,
        [
          ["Id", ({ xid }) => transactionLink(xid, h("code", {}, xid)), "tight"],
          ["Name", ({ name }) => name],
          ["State", ({ state, waiting }) => badge(waiting ? "waiting" : state), "tight"],
          ["Service", ({ service }) => service],
          ["Databases", ({ databases }) => databases.map(({ label }) => label).join(", ")],
          ["Cause", ({ cause }) => cause && h("span", { title: cause.detail }, words(cause.kind))],
          ["Locks", ({ locks }) => (locks ? count(locks) : muted("–")), "number"],
          ["Took", ({ duration_ms }) => (duration_ms == null ? muted("–") : duration(duration_ms)), "number"],
          ["Age", ({ age_ms }) => duration(age_ms), "number"],
        ],
        Object.keys(visit.query).length ? "No transaction matches these filters." : "No transaction has run yet.",
        ({ xid }) => xid,
      ),
    ),
  ];
}
