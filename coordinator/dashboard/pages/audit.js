// What admins did, and why.

/** @import { AuditEntry, Page } from "../model.js" */
/** @import { Visit } from "../widgets.js" */
import { get } from "../api.js";
import { h } from "../dom.js";
import { PAGE_SIZE, auditTable, card, pager } from "../widgets.js";

/** @param {Visit} visit */
export async function auditPage(visit) {
  /** @type {Page<AuditEntry>} */
  const { total, items } = await get("audit", { ...visit.query, limit: String(PAGE_SIZE) });
  return () => [h("h1", {}, "Audit trail"), card("Newest first", pager(visit, total), auditTable(items))];
}
