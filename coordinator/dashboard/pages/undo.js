// A transaction's inverse statements, each row's three versions, and the two ways to settle a conflict.
// They are read through a service only when asked for, and never refresh unasked: a restore is checked
// against exactly what was shown.

/** @import { Child } from "../dom.js" */
/** @import { Choice, Column, Inverse, Page, Transaction, Undo } from "../model.js" */
/** @import { Visit } from "../widgets.js" */
import { asApiError, get } from "../api.js";
import { confirmAction } from "../dialog.js";
import { h } from "../dom.js";
import { count, plural, sentence, utc } from "../format.js";
import { card, empty, muted, notice, table } from "../widgets.js";

/** @type {{ of: string, at: number, undos?: Undo[], error?: string } | null} */
let reading = null;

/** @param {Transaction} transaction */
const identify = ({ xid, state, parts }) => [xid, state, ...parts.map((part) => part.state)].join();

export function forgetUndo() {
  reading = null;
}
addEventListener("hashchange", forgetUndo);

/**
 * Reads the rows, unless they were read since the transaction last moved.
 * @param {Transaction} transaction
 * @param {Visit} visit
 */
export async function loadUndo(transaction, { refresh }) {
  if (reading?.of === identify(transaction)) return;
  const mine = (reading = { of: identify(transaction), at: Date.now() });
  try {
    /** @type {Page<Undo>} */
    const { items } = await get(`transactions/${transaction.xid}/undo`);
    Object.assign(mine, { undos: items });
  } catch (thrown) {
    Object.assign(mine, { error: asApiError(thrown).message });
  }
  refresh();
}

/**
 * @param {Transaction} transaction
 * @param {Visit} visit
 */
export function undoCards(transaction, visit) {
  const title = "Inverse SQL and row values";
  if (visit.session.role !== "admin") return [card(title, null, empty("A read-only token sees no row values."))];
  const read = () => {
    forgetUndo();
    loadUndo(transaction, visit);
    visit.refresh();
  };
  if (reading?.of !== identify(transaction)) {
    const show = h("button.small", { onclick: read }, "Show");
    return [card(title, show, empty("These are read on demand, through a service attached to each database."))];
  }
  const again = [`Read at ${utc(reading.at)}`, h("button.small", { onclick: read }, "Read again")];
  if (reading.error) return [card(title, again, notice("bad", sentence(reading.error)))];
  if (!reading.undos) return [card(title, null, empty("Reading the rows…"))];
  if (!reading.undos.length) return [card(title, again, empty("There is nothing to undo."))];
  return reading.undos.map((undo) => {
    const part = transaction.parts.find(({ database }) => database.id === undo.database.id);
    if (part?.step && !undo.error) {
      const records = undo.statements.map(({ sql }) => h("article.inverse", {}, h("pre", {}, sql)));
      return card(`Next in ${undo.database.label}`, again, records.length ? records : empty("Its try never began."));
    }
    const stopped = part?.state === "stopped" || (part?.state === "in_doubt" && undo.conflicts > 0);
    const left = undo.total - undo.statements.length;
    const body = undo.error
      ? [notice("bad", sentence(undo.error))]
      : [
          ...undo.statements.map(statement),
          undo.total === 0 && empty("This database holds no undo record for it."),
          left > 0 && empty(`${count(left)} more are not shown. Those in conflict come first.`),
          stopped && choices(transaction, undo, visit),
        ];
    return card(`Rows to restore in ${undo.database.label}`, again, body);
  });
}

/**
 * @param {string | null} text
 * @param {boolean} rowExists
 */
const value = (text, rowExists) =>
  !rowExists ? h("i.muted", {}, "no row") : text == null ? h("i.muted", {}, "NULL") : h("code.value", {}, text);

/** @param {Inverse} inverse */
function rowTitle({ table, key }) {
  return [h("b", {}, table), h("code", {}, key)];
}

/** @param {Inverse} inverse */
function statement(inverse) {
  const { conflict, columns, sql, existed_before, existed_after, exists_now } = inverse;
  /** @param {Column} column */
  const current = ({ current, conflicts }) => h(conflicts ? "mark" : "span", {}, value(current, exists_now));
  const versions = table(
    columns,
    [
      ["Column", ({ name, conflicts }) => [name, conflicts && h("span.unseen", {}, " (conflicts)")]],
      ["Before the transaction", ({ before }) => value(before, existed_before)],
      ["As it left it", ({ after }) => value(after, existed_after)],
      ["Now", current],
    ],
    "No column is compared.",
  );
  const verdict = conflict ? [h("span.badge.bad", {}, "Conflict"), sentence(conflict)] : [h("span.badge", {}, "Can be undone")];
  return h("article.inverse", {}, h("div.inline", {}, ...rowTitle(inverse), verdict), versions, h("pre", {}, sql));
}

/**
 * @param {Transaction} transaction
 * @param {Undo} undo
 * @param {Visit} visit
 */
function choices({ xid }, undo, { refresh }) {
  /** @type {(choice: Choice, verb: string, effect: string) => Element} */
  const offer = (choice, verb, effect) => {
    const onclick = () =>
      confirmAction({
        title: `${verb} in ${undo.database.label}?`,
        preview: [h("p", {}, effect), ...preview(undo, choice)],
        verb,
        destructive: choice === "restore",
        path: `transactions/${xid}/resolve`,
        body: { database: undo.database.id, choice, fingerprint: undo.fingerprint },
        after() {
          forgetUndo();
          refresh();
        },
      });
    return h("div", {}, h("button", { onclick }, `${verb}…`), h("p.muted", {}, effect));
  };
  return h(
    "footer.choices",
    {},
    offer("keep_current", "Keep current values", "What conflicts stays as it is now. The rest is undone."),
    offer("restore", "Restore old values", "Overwrites the outside change, but only if the rows are still as shown."),
  );
}

/**
 * What each conflict will come to.
 * @param {Undo} undo
 * @param {Choice} choice
 */
function preview({ statements, total, conflicts }, choice) {
  const shown = statements.filter(({ conflict }) => conflict);
  const outcomes = table(
    shown.flatMap((inverse) => changes(inverse, choice).map((change) => ({ inverse, change }))),
    [
      ["Row", ({ inverse }) => h("span.inline", {}, rowTitle(inverse))],
      ["Column", ({ change }) => change[0]],
      ["Now", ({ change }) => change[1]],
      ["Afterwards", ({ change }) => change[2]],
    ],
    "No row conflicts.",
  );
  return [
    outcomes,
    conflicts > shown.length && h("p", {}, `${count(conflicts - shown.length)} more conflicts are settled the same way.`),
    total > conflicts && h("p.muted", {}, `${plural(total - conflicts, "other row")} will be undone as usual.`),
  ];
}

/**
 * @param {Inverse} inverse
 * @param {Choice} choice
 * @returns {[column: Child, now: Child, afterwards: Child][]}
 */
function changes({ columns, existed_before, existed_after, exists_now }, choice) {
  const keeps = choice === "keep_current";
  const isReplaced = !existed_after && exists_now;
  const disputed = columns.filter((column) => column.conflicts || (isReplaced && column.before !== column.current));
  if (existed_before && exists_now && disputed.length) {
    return disputed.map(({ name, before, current }) => [
      name,
      value(current, true),
      keeps ? [value(current, true), muted(" kept")] : value(before, true),
    ]);
  }
  /** @param {string} afterwards */
  const wholeRow = (afterwards) => /** @type {[Child, Child, Child]} */ ([muted("all"), exists_now ? "There" : "Gone", afterwards]);
  if (existed_after && !exists_now) {
    // An update's record holds only the columns that it changed, which is too little to rebuild the row.
    return [wholeRow(existed_before && !keeps ? "It can't be rebuilt, so the rollback will stop again" : "Stays gone")];
  }
  if (!existed_before && disputed.length) return [wholeRow(keeps ? "Stays" : "Deleted")];
  // Nothing in the row itself differs: a constraint, or a change to its table, is in the way.
  return [wholeRow(`Undone if the database allows it; if not, ${keeps ? "left as it is" : "the rollback stops again"}`)];
}
