// One transaction: where it stands, why, what it blocks, and what an admin can do about it.

/** @import { Child } from "../dom.js" */
/** @import { Part, Transaction, Wait } from "../model.js" */
/** @import { Visit } from "../widgets.js" */
import { get } from "../api.js";
import { confirmAction } from "../dialog.js";
import { h } from "../dom.js";
import { count, duration, plural, sentence, words } from "../format.js";
import { auditTable, badge, card, href, muted, notice, party, rowName, table } from "../widgets.js";
import { locksTable } from "./locks.js";
import { forgetUndo, loadUndo, undoCards } from "./undo.js";

/** @type {Record<Transaction["timeline"][number]["kind"], string>} */
const EVENT_TONES = { began: "", branch: "info", committed: "good", confirmed: "good", rollback_decided: "warn", undone: "warn", rolled_back: "" };

/**
 * For the causes that may come with no detail.
 * @type {Record<string, string>}
 */
const CAUSES = {
  requested: "the service that began it returned an error, or asked for it",
  abandoned: "the service that began it panicked, or dropped it",
  unavailable: "the coordinator could not be reached in time",
};

/** @param {Visit} visit */
export async function transactionPage(visit) {
  /** @type {Transaction} */
  const transaction = await get(`transactions/${encodeURIComponent(visit.id)}`);
  const { state, held, locks, audit } = transaction;
  const unfinished = transaction.duration_ms == null;
  const needsAdmin = state === "stopped" || state === "in_doubt";
  if (needsAdmin && visit.session.role === "admin") loadUndo(transaction, visit);
  return () => [
    heading(transaction, visit),
    state === "stopped" && stoppedNotice(transaction),
    state === "in_doubt" && doubtNotice(),
    facts(transaction),
    ...(needsAdmin ? undoCards(transaction, visit) : []),
    h("div.columns", { "data-key": "course" }, timeline(transaction), parts(transaction)),
    unfinished &&
      h(
        "div.columns",
        { "data-key": "waits" },
        waits("It blocks", transaction.blocks, "Nothing is queued behind it right now."),
        waits("It waits for", transaction.waits_for, "It waits for no lock."),
      ),
    unfinished &&
      card("Locks", locks > held.length && `${held.length} of ${count(locks)}`, locksTable(held, "It holds no lock.")),
    ...(unfinished && !needsAdmin ? undoCards(transaction, visit) : []),
    audit.length > 0 && card("Admin actions", null, auditTable(audit)),
  ];
}

/**
 * @param {Transaction} transaction
 * @param {Visit} visit
 */
function heading({ xid, name, state, branches, databases, parts }, { session, refresh }) {
  const after = () => {
    forgetUndo();
    refresh();
  };
  const rollBack = () =>
    confirmAction({
      title: `Roll back ${name || xid}?`,
      preview: h("p", {}, `This undoes its ${plural(branches, "branch")}, unless it commits first. If a row has changed since, the rollback stops there and overwrites nothing.`),
      verb: "Roll back",
      destructive: true,
      path: `transactions/${xid}/rollback`,
      after,
    });
  const commit = () =>
    confirmAction({
      title: `Keep the writes of ${name || xid}?`,
      preview: h("p", {}, "Its rows stay as they are, and its undo records are deleted. It can't be rolled back afterwards."),
      verb: "Keep its writes",
      destructive: true,
      path: `transactions/${xid}/commit`,
      after,
    });
  const retry = () =>
    confirmAction({
      title: "Retry the rollback?",
      preview: h("p", {}, "It runs again now, with the usual checks. If a row still conflicts, it stops again and changes nothing."),
      verb: "Retry",
      path: `transactions/${xid}/retry`,
      after,
    });
  const stuck = parts.some((part) => part.step && (part.attempts > 0 || part.state === "no_service"));
  const skip = () =>
    confirmAction({
      title: "Skip its newest unfinished step?",
      preview: h("p", {}, "Its handler is not called again, and its record is deleted. Confirm or cancel it in the outside system yourself."),
      verb: "Skip",
      destructive: true,
      path: `transactions/${xid}/skip`,
      after,
    });
  const undecided = (state === "open" || state === "in_doubt") && databases.length > 0;
  const admin = session.role === "admin";
  return h(
    "div.heading",
    {},
    h("a", { href: href("transactions") }, "Transactions"),
    muted("/"),
    h("h1", {}, name || xid),
    badge(state),
    h(
      "div.actions",
      {},
      admin && state === "in_doubt" && h("button", { onclick: commit }, "Keep its writes…"),
      admin && undecided && h("button", { onclick: rollBack }, "Roll back…"),
      admin && (state === "stopped" || state === "rolling_back") && h("button", { onclick: retry }, "Retry…"),
      admin && stuck && h("button", { onclick: skip }, "Skip step…"),
    ),
  );
}

/** @param {Transaction} transaction */
function stoppedNotice({ parts, locks, blocking }) {
  const reasons = parts.flatMap(({ database, stop_reason }) =>
    stop_reason ? [h("p", {}, `In ${database.label}, ${stop_reason}.`)] : [],
  );
  const queued = blocking ? `, with ${plural(blocking, "write")} queued behind it` : "";
  const stake = `Nothing was overwritten. Until this is settled it keeps ${plural(locks, "lock")}${queued}.`;
  return notice("bad", "This rollback stopped, and needs an admin", reasons, h("p", {}, stake));
}

function doubtNotice() {
  return notice(
    "bad",
    "Another cluster began this transaction, and its decision is not known",
    h("p", {}, "Its databases take no writes until you keep its writes or roll them back. Your application's own records should say which is right."),
  );
}

/** @param {Transaction} transaction */
function facts({ xid, service, age_ms, duration_ms, deadline_in_ms, trace_id, cause }) {
  /** @type {(term: string, value: Child) => Element} */
  const fact = (term, value) => h("div", {}, h("dt", {}, term), h("dd", {}, value));
  return h(
    "dl.card.facts",
    { "data-key": "facts" },
    fact("Id", h("code", {}, xid)),
    fact("Service", service || muted("unknown")),
    fact(service ? "Began" : "Found", `${duration(age_ms)} ago`),
    duration_ms != null && fact("Took", duration(duration_ms)),
    deadline_in_ms != null && fact("Deadline", `in ${duration(deadline_in_ms)}`),
    trace_id && fact("Trace", h("code", {}, trace_id)),
    cause && fact("Why it rolled back", `${words(cause.kind)}: ${cause.detail || (CAUSES[cause.kind] ?? "no more is known")}`),
  );
}

/** @param {Transaction} transaction */
function timeline({ timeline: events }) {
  const end = Math.max(1, ...events.map(({ after_ms }) => after_ms));
  /** @param {number} ms */
  const at = (ms) => `${((100 * ms) / end).toFixed(1)}%`;
  const steps = events.map((event, index) => ({ ...event, from: events[index - 1]?.after_ms ?? 0 }));
  /** @param {(typeof steps)[number]} step */
  const bar = ({ kind, from, after_ms }) =>
    h(
      `svg.span.${EVENT_TONES[kind]}`,
      { "aria-hidden": "true" },
      h("line", { x1: at(from), x2: at(after_ms), y1: "50%", y2: "50%" }),
      h("circle", { cx: at(after_ms), cy: "50%", r: 4 }),
    );
  const rows = table(
    steps,
    [
      ["Step", ({ kind, detail }) => h("span.inline", {}, words(kind), muted(detail)), "wide"],
      ["", bar],
      ["At", ({ after_ms }) => `+${duration(after_ms)}`, "number"],
    ],
    "Its steps are not known.",
  );
  return card("Timeline", null, rows);
}

/** @param {Transaction} transaction */
function parts({ parts }) {
  /** @param {Part} part */
  const progress = ({ step, state, attempts, last_error, next_retry_in_ms, stop_reason }) => [
    state === "no_service" &&
      h("div", {}, step ? "Start a service that has this handler." : "Start a service that wraps this database, and the rollback goes on."),
    state === "waiting" && h("div", {}, "Its turn comes after a newer step's."),
    (stop_reason || last_error) && h("div", {}, sentence(stop_reason ?? last_error ?? "")),
    attempts > 0 && muted(plural(attempts, "failed attempt")),
    next_retry_in_ms != null && muted(`, next in ${duration(next_retry_in_ms)}`),
  ];
  const rows = table(
    parts,
    [
      ["Database", ({ database }) => database.label, "tight"],
      ["State", ({ state }) => badge(state), "tight"],
      ["Last error", progress, "wide"],
    ],
    "It has written to no database.",
  );
  return card("Databases", null, rows);
}

/**
 * @param {string} title
 * @param {Wait[]} all
 * @param {string} whenEmpty
 */
function waits(title, all, whenEmpty) {
  const rows = table(
    all,
    [
      ["Transaction", ({ other }) => party(other)],
      ["Row", rowName],
      ["Waited", ({ waited_ms }) => duration(waited_ms), "number"],
    ],
    whenEmpty,
  );
  return card(title, null, rows);
}
