// The frame around the pages: signing in, addresses, refreshing, and what to show when the cluster can't answer.

/** @import { Child } from "./dom.js" */
/** @import { Cluster, Session } from "./model.js" */
/** @import { Visit } from "./widgets.js" */
import { ApiError, asApiError, get, token } from "./api.js";
import { formValues, h, patch } from "./dom.js";
import { sentence, utc } from "./format.js";
import { auditPage } from "./pages/audit.js";
import { locksPage } from "./pages/locks.js";
import { overviewPage } from "./pages/overview.js";
import { transactionPage } from "./pages/transaction.js";
import { transactionsPage } from "./pages/transactions.js";
import { empty, href, nodesCard, notice } from "./widgets.js";

const REFRESH_MS = 2000;
const THEME_KEY = "rescind-theme";

/** @type {Record<string, { title: string, load: (visit: Visit) => Promise<() => Child> }>} */
const SECTIONS = {
  "": { title: "Overview", load: overviewPage },
  transactions: { title: "Transactions", load: (visit) => (visit.id ? transactionPage : transactionsPage)(visit) },
  locks: { title: "Locks", load: locksPage },
  audit: { title: "Audit trail", load: auditPage },
};

/** @type {Session | null} */
let session = null;
/** The last page that loaded. It stays, marked as old, while the cluster can't answer. */
let shown = { draw: /** @type {(() => Child) | null} */ (null), at: 0 };
/** @type {{ error: ApiError, cluster: Cluster | null } | null} */
let trouble = null;
let paused = false;
let visits = 0;
let latestLoad = 0;
let timer = 0;

function address() {
  const [path = "", query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section = "", id = ""] = path.split("/");
  return { path, section, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

async function refresh() {
  clearTimeout(timer);
  const thisLoad = ++latestLoad;
  if (!token.get()) session = null;
  else {
    try {
      session ??= await get("session");
      const { section, ...rest } = address();
      const page = SECTIONS[section];
      if (!page || !session) throw new ApiError("not_found", "The dashboard has no such page.");
      const draw = await page.load({ ...rest, session, refresh });
      if (thisLoad !== latestLoad) return;
      shown = { draw, at: Date.now() };
      trouble = null;
    } catch (thrown) {
      const error = asApiError(thrown);
      const cluster = error.code === "no_quorum" ? await get("cluster").catch(() => null) : null;
      if (thisLoad !== latestLoad) return;
      trouble = { error, cluster };
      if (error.code === "unauthorized") {
        token.set(null);
        session = null;
      }
    }
    if (!paused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  }
  render();
}

function render() {
  document.title = `${token.get() ? (SECTIONS[address().section]?.title ?? "Not found") : "Sign in"} · Rescind`;
  const app = document.getElementById("app");
  if (app) patch(app, h("div", { id: "app" }, token.get() ? [topBar(), content()] : signIn()));
}

function content() {
  const page = shown.draw
    ? h(`div.page.${trouble ? "stale" : ""}`, { "data-key": "page" }, shown.draw())
    : !trouble && empty("Loading…");
  return h("main", { "data-key": visits }, trouble && troubleNotice(trouble), page);
}

/** @param {NonNullable<typeof trouble>} trouble */
function troubleNotice({ error, cluster }) {
  const titles = { no_quorum: "No quorum", unreachable: "No answer", not_found: "Not found" };
  const title = Reflect.get(titles, error.code) ?? "That did not work";
  const age = shown.draw && h("p", {}, `The faded part below is what was known at ${utc(shown.at)}.`);
  const tone = error.code === "not_found" ? "warn" : "bad";
  return [notice(tone, title, h("p", {}, sentence(error.message).replace(/\.?$/, ".")), age), cluster && nodesCard(cluster)];
}

const brand = () => h("span.brand", {}, h("img", { src: "icon.svg", alt: "" }), "Rescind");

function topBar() {
  const links = Object.entries(SECTIONS).map(([section, { title }]) =>
    h("a", { href: href(section), "aria-current": section === address().section && "page" }, title),
  );
  const [liveness, tone] = paused ? ["Paused", "warn"] : trouble ? ["Retrying", "bad"] : ["Live", "good"];
  const togglePause = () => {
    paused = !paused;
    refresh();
  };
  const signOut = () => {
    token.signOut();
    trouble = null;
    navigate();
  };
  return h(
    "header.top",
    { "data-key": "top" },
    brand(),
    h("nav", { "aria-label": "Pages" }, links),
    h(
      "div.tools",
      {},
      session && h("span.muted", {}, `Node ${session.node} · ${session.role === "admin" ? "admin" : "read-only"}`),
      h(`button.quiet.legend.${tone}`, { onclick: togglePause, title: "Pause or resume refreshing" }, liveness),
      h("button.quiet", { onclick: switchTheme }, isDark() ? "Light theme" : "Dark theme"),
      h("button.quiet", { onclick: signOut }, "Sign out"),
    ),
  );
}

function signIn() {
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(formValues(event).token ?? null);
    navigate();
  };
  const field = h("input", { name: "token", type: "password", required: true, autofocus: true, autocomplete: "off" });
  return h(
    "form.card.sign-in",
    { onsubmit, "data-key": "sign-in" },
    h("h1", {}, brand()),
    trouble?.error.code === "unauthorized" && notice("bad", "That token was not accepted."),
    h("label", {}, h("span", {}, "Admin or read-only token"), field),
    h("button.primary", { type: "submit" }, "Sign in"),
    h("p.muted", {}, "A node that was given no token keeps one in ", h("code", {}, "admin-token"), " in its data folder."),
  );
}

function isDark() {
  const theme = localStorage.getItem(THEME_KEY);
  return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

function switchTheme() {
  localStorage.setItem(THEME_KEY, isDark() ? "light" : "dark");
  applyTheme();
  render();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME_KEY) ?? "";
}

function navigate() {
  // A sign-in link's token must not stay in the address bar or the history.
  if (location.hash.startsWith("#token=")) {
    token.set(decodeURIComponent(location.hash.slice("#token=".length)));
    session = null;
    history.replaceState(null, "", href(""));
  }
  shown = { draw: null, at: 0 };
  trouble = null;
  visits += 1;
  render();
  scrollTo(0, 0);
  refresh();
}

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => !document.hidden && !paused && refresh());
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || event.target instanceof HTMLInputElement || !(search instanceof HTMLElement)) return;
  event.preventDefault();
  search.focus();
});
applyTheme();
navigate();
token.shareBetweenTabs(navigate);
