// Who holds which rows, who queues for them, and which rows are fought over most.

/** @import { Claim, Database, Lock, Locks, Page } from "../model.js" */
/** @import { Visit } from "../widgets.js" */
import { get } from "../api.js";
import { h } from "../dom.js";
import { count, duration } from "../format.js";
import { PAGE_SIZE, card, filters, muted, pager, party, rowName, table } from "../widgets.js";
import { databaseOptions } from "./transactions.js";

const CLAIMS_SHOWN = 5;

/** @param {Visit} visit */
export async function locksPage(visit) {
  /** @type {[Locks, Page<Database>]} */
  const [{ total, items, contended }, databases] = await Promise.all([
    get("locks", { ...visit.query, limit: String(PAGE_SIZE) }),
    get("databases"),
  ]);
  const filtered = Object.keys(visit.query).length > 0;
  return () => [
    h("h1", {}, "Locks"),
    filters(visit, [
      ["table", "Table"],
      ["database", "Database", databaseOptions(databases)],
    ]),
    card(
      "Most contended rows",
      "Since the last election",
      table(
        contended,
        [
          ["Row", rowName],
          ["Database", ({ database }) => database.label],
          ["Waits", ({ waits }) => count(waits), "wide"],
        ],
        "No write has had to wait.",
      ),
    ),
    card("Held now", pager(visit, total), locksTable(items, filtered ? "No lock matches these filters." : "No lock is held.")),
  ];
}

/**
 * @param {Lock[]} locks
 * @param {string} whenEmpty
 */
export function locksTable(locks, whenEmpty) {
  return table(
    locks.filter((lock) => !repeatsItsRow(lock, locks)),
    [
      ["Row", rowName],
      ["Database", ({ database }) => database.label],
      ["Held by", ({ holders }) => claims(holders)],
      ["Queue", ({ queue }) => claims(queue)],
    ],
    whenEmpty,
  );
}

/**
 * An insert or a delete locks its row and its key's value. The second says nothing more, unless someone waits for it.
 * @param {Lock} lock
 * @param {Lock[]} locks
 */
function repeatsItsRow({ database, table, label, holders, queue }, locks) {
  const place = JSON.stringify([database, table, holders]);
  /** @param {Lock} row */
  const isItsRow = (row) => `value ${row.label}` === label && JSON.stringify([row.database, row.table, row.holders]) === place;
  return !queue.length && locks.some(isItsRow);
}

/** @param {Claim[]} all */
function claims(all) {
  if (!all.length) return muted("–");
  const lines = all.slice(0, CLAIMS_SHOWN).map((claim) => {
    const note = claim.waited_ms == null ? claim.mode : `${claim.mode}, for ${duration(claim.waited_ms)}`;
    return h("div.inline", {}, party(claim), muted(note));
  });
  return [...lines, all.length > CLAIMS_SHOWN && muted(`and ${count(all.length - CLAIMS_SHOWN)} more`)];
}
