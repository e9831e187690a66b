// Uses the dashboard as an admin would. Run by tests/e2e/admin/browser.rs, which owns the cluster and the database.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const [address, adminToken, viewerToken] = process.argv.slice(2);
const answers = createInterface({ input: process.stdin })[Symbol.asyncIterator]();

async function host(request) {
  console.log(request);
  return (await answers.next()).value;
}

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const context = await browser.newContext();
context.setDefaultTimeout(120_000);
const problems = [];
context.on("weberror", (error) => problems.push(error.error()));
context.on("console", (message) => /Content Security Policy|Trusted/.test(message.text()) && problems.push(message.text()));
context.on("request", (request) => !request.url().startsWith(address) && problems.push(request.url()));
const page = await context.newPage();

const see = (text, within = page) => within.getByText(text).first().waitFor();
const click = (role, name) => page.getByRole(role, { name, exact: true }).first().click();
const card = (name) => page.getByRole("region", { name });
const dialog = page.getByRole("dialog");

async function signIn(token) {
  await page.getByLabel("Admin or read-only token").fill(token);
  await page.keyboard.press("Enter");
}

async function openTheStuckOne() {
  await click("link", "Overview");
  await card("Needs attention").getByRole("link").click();
  await see("This rollback stopped");
}

async function giveReason(reason) {
  await dialog.getByLabel("Reason").fill(reason);
  await page.keyboard.press("Enter");
}

async function finish(reason) {
  await giveReason(reason);
  await dialog.waitFor({ state: "detached" });
  await see("Rolled back", page.locator(".heading"));
}

const cells = (within, column) => within.getByRole("row").filter({ hasText: column }).getByRole("cell").allInnerTexts();

try {
  await page.goto(address);
  await signIn("wrong");
  await see("That token was not accepted.");

  // A viewer finds the problem, but gets no values and no buttons.
  const first = await host("stop sku-7731");
  await signIn(viewerToken);
  await openTheStuckOne();
  await see("A read-only token sees no row values.");
  assert.doesNotMatch(await page.content(), /sku-7731|Retry…/);
  await click("button", "Sign out");

  // The sign-in link leaves no token in the address, and a second tab needs none.
  await page.goto(`${address}#token=${adminToken}`);
  await see("Needs attention");
  assert.ok(!page.url().includes(adminToken));
  const tab = await context.newPage();
  await tab.goto(`${address}#/locks`);
  await see("sku-7731", tab);
  // An inserted row has two locks, and one line.
  await host("insert sku-fresh");
  await see("sku-fresh", tab);
  assert.equal(await tab.getByRole("row").filter({ hasText: "sku-fresh" }).count(), 1);
  await host("shell rollback");
  await tab.close();

  // Keep the current values: three clicks from the overview.
  await openTheStuckOne();
  await card("Rows to restore").waitFor();
  assert.deepEqual((await cells(card("Rows to restore"), "qty")).slice(1), ["10", "9", "99"]);
  await click("button", "Keep current values…");
  assert.deepEqual((await cells(dialog, "qty")).slice(2), ["99", "99 kept"]);
  await finish("the recount is right");
  assert.equal(await host("row sku-7731"), "99 old");

  // Restore, which is refused while the row is not what was shown. Markup in a value stays text.
  const markup = "<img src=x onerror=alert(1)><b>";
  await host("stop sku-2");
  await openTheStuckOne();
  await click("button", "Restore old values…");
  assert.deepEqual((await cells(dialog, "qty")).slice(2), ["99", "20"]);
  await host(`sql update stock set note = '${markup}' where sku = 'sku-2'`);
  await giveReason("too early");
  await see("Not finished", dialog);
  assert.equal(await host("row sku-2"), `99 ${markup}`);
  await page.keyboard.press("Escape");
  await see(markup, card("Rows to restore"));
  await click("button", "Restore old values…");
  await finish(markup);
  assert.equal(await host("row sku-2"), "20 old");

  // Mend the row by hand, and retry.
  await host("stop sku-3");
  await openTheStuckOne();
  await host("sql update stock set qty = 29 where sku = 'sku-3'");
  await click("button", "Retry…");
  await finish("mended by hand");
  assert.equal(await host("row sku-3"), "30 old");

  // Find an open transaction by keyboard, and roll it back. Typing outlives the refreshes that it causes.
  const open = await host("open sku-4");
  await click("link", "Transactions");
  await see(first);
  await page.keyboard.press("/");
  await page.keyboard.type(open, { delay: 20 });
  await see("1–1 of 1");
  assert.equal(await page.locator(":focus").inputValue(), open);
  await page.getByRole("link", { name: open }).press("Enter");
  await click("button", "Show");
  await see(/update .*stock/i, card("Rows to restore"));
  await click("button", "Roll back…");
  await finish("it hung");
  assert.equal(await host("row sku-4"), "40 old");

  // A confirm that keeps failing shows its error as text, and is skipped.
  await host("fail confirm");
  await click("link", "Overview");
  await see("failed: the provider is <b>down</b>", card("Needs attention"));
  await card("Needs attention").getByRole("link").click();
  await see("Confirming", card("Databases"));
  await click("button", "Show");
  await see('its try with "card" gave "held-card"', card("Next in step pay"));
  await click("button", "Skip step…");
  await giveReason("captured by hand");
  await see("captured by hand", card("Admin actions"));

  await click("link", "Audit trail");
  for (const reason of ["the recount is right", markup, "mended by hand", "it hung"]) await see(reason);
  assert.equal(await page.locator("main img").count(), 0);

  await click("link", "Overview");
  await see("Nothing is stuck.");
  await host("lose quorum");
  await see("No quorum");
  await see("The faded part below is what was known at");
  assert.deepEqual(problems, []);
} catch (error) {
  console.error(await page.locator("body").innerText(), problems);
  throw error;
} finally {
  await browser.close();
  process.stdin.destroy();
}
