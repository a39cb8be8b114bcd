// Pick the page by the address, draw it every two seconds, and say when its figures are old.

import { alerts } from "./alerts.js";
import { browse } from "./browse.js";
import { loadControl, notice } from "./control.js";
import { draw, html } from "./dom.js";
import { edit } from "./edit.js";
import { explain } from "./explain.js";
import { span } from "./format.js";
import { letters } from "./letters.js";
import { api, history, jobs } from "./lists.js";
import { overview } from "./overview.js";
import { card, empty, field, form, note, prose } from "./parts.js";
import { run } from "./run.js";
import { request } from "./server.js";

// Each takes {status, server, control, query}, and returns its elements.
const PAGES = { jobs, overview, browse, alerts, explain, letters, edit, run, history, api };
const REFRESH_MS = 2000, BUSY_REFRESH_MS = 500, STALE_MS = 6000;

const [main, health, age, problems, notices] = ["main", "#health", "#age", "#problems", "#notice"].map((name) => document.querySelector(name));
let turn = 0, timer, shown = null, isNewAddress = false;
let verdict = ["", ""], isFailing = false;
const asOf = { status: null, page: null };

function place() {
  const [name, ...query] = (location.hash.slice(1) || (location.pathname === "/docs" ? "api" : "")).split("?");
  return [Object.hasOwn(PAGES, name) ? name : "jobs", Object.fromEntries(new URLSearchParams(query.join("?")))];
}

// It runs by its own clock, since a server that hangs gives no answer to act on.
function showAge() {
  const known = Object.values(asOf).filter(Boolean), ms = Date.now() - Math.min(...known);
  const isStale = known.length > 0 && (isFailing || ms > STALE_MS);
  const [text, tone] = isStale && !isFailing ? ["unknown", "warn"] : verdict;
  draw(health, text);
  health.className = `pill ${tone}`;
  draw(age, isStale && asOf.page && `These figures are ${span(Math.round(ms / 1000))} old.`);
  document.body.classList.toggle("stale", isStale);
}

function showHealth(text, tone, found) {
  verdict = [text, tone];
  draw(problems, found.map(([problem, tone]) => note(tone, prose(problem))));
}

function showStatus(status) {
  document.title = `${status.job} · Tidemill`;
  draw(document.querySelector("#job"), status.job);
  const found = status.problems.map((problem) => [problem, "bad"]);
  if (status.needs_rebuild && !status.dump?.is_running) found.push(["Earlier logic wrote some rows: run `tidemill rebuild`.", "warn"]);
  showHealth(...(status.problems.length ? ["not healthy", "bad"] : ["healthy", "good"]), found);
}

function askForToken() {
  const open = ({ token }, element) => {
    for (const use of ["token", "control"]) sessionStorage.setItem(use, token.trim()); // it may be either
    element.reset();
    refresh();
  };
  Object.assign(asOf, { status: null, page: null });
  showHealth("locked", "warn", sessionStorage.getItem("token") ? [["Wrong token.", "bad"]] : []);
  draw(main, card("This server needs its token", form("Open", open, field("Token", "token", { type: "password", required: true }))));
}

async function refresh() {
  const mine = ++turn, asked = Date.now(), [name, query] = place();
  let pause = REFRESH_MS;
  clearTimeout(timer);
  try {
    const server = (await request("/server", { patience: STALE_MS })).json, control = await loadControl(server);
    if (mine !== turn) return;
    draw(notices, notice(control));
    if (control?.runs.some((each) => !each.ended && !each.title.startsWith("start"))) pause = BUSY_REFRESH_MS;
    const { json: status, age } = await request("/status", { patience: STALE_MS });
    if (mine !== turn) return;
    [asOf.status, isFailing] = [asked - 1000 * age, false];
    showStatus(status);
    showAge();
    const content = await PAGES[name]({ status, server, control, query });
    if (mine !== turn) return;
    draw(main, content);
    if (isNewAddress) for (const each of main.querySelectorAll("[role=search]")) each.reset();
    [asOf.page, isNewAddress] = [asked, false];
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return askForToken(), showAge();
    isFailing = true;
    showHealth("out of reach", "bad", [[error.message, "bad"]]);
    if (!asOf.page) draw(main, card("", empty("This page could not be loaded. It keeps trying.")));
  }
  showAge();
  timer = setTimeout(refresh, pause);
}

function go() {
  const [name] = place();
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  if (name !== shown) main.replaceChildren(html("p", { class: "empty" }, "Loading…"));
  [shown, asOf.page, isNewAddress] = [name, null, true];
  refresh();
}

document.querySelector("#skip").onclick = () => main.focus();
addEventListener("hashchange", go);
for (const event of ["redraw", "resize"]) addEventListener(event, refresh);
document.addEventListener("visibilitychange", () => document.hidden || (showAge(), refresh()));
setInterval(showAge, 500);
go();
