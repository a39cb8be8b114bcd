import { card, get, html, prose } from "./dom.js";
import { explain } from "./explain.js";
import { alerts, api, letters } from "./lists.js";
import { overview } from "./overview.js";

const PAGES = { overview, explain, alerts, letters, api };
const STILL = [explain, api];
const REFRESH_MS = 2000;

const main = document.querySelector("main");
const put = (parent, children) => parent.replaceChildren(...[children].flat(Infinity).filter(Boolean));
let turn = 0, drawn = null, timer;

function showHealth(text, tone, problems) {
  Object.assign(document.querySelector("#health"), { textContent: text, className: `pill ${tone}` });
  put(document.querySelector("#problems"), problems.map(([problem, tone]) => html("p", { class: tone }, prose(problem))));
}

function askForToken(problem) {
  const token = html("input", { type: "password", "aria-label": "Token", required: "" });
  const form = html("form", {}, token, html("button", {}, "Open"));
  form.onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", token.value);
    refresh();
  };
  showHealth("locked", "warn", sessionStorage.getItem("token") ? [[problem, "bad"]] : []);
  put(main, card("This server needs its token", form));
}

async function refresh() {
  const mine = ++turn, [name, query] = (location.hash.slice(1) || (location.pathname === "/docs" ? "api" : "overview")).split("?");
  const page = Object.hasOwn(PAGES, name) ? PAGES[name] : overview;
  clearTimeout(timer);
  for (const tab of document.querySelectorAll("nav a")) tab.toggleAttribute("aria-current", tab.hash === `#${page.name}`);
  try {
    const status = await get("/status");
    // Redrawing would drop what someone is typing or selecting.
    const isLeft = drawn === page && (STILL.includes(page) || !getSelection().isCollapsed);
    const content = isLeft ? null : await page(status, new URLSearchParams(query));
    if (mine !== turn) return;
    document.title = `${status.job} · Tidemill`;
    document.querySelector("#job").textContent = status.job;
    const problems = status.problems.map((problem) => [problem, "bad"]);
    if (status.needs_rebuild && !status.dump?.is_running) problems.push(["Earlier logic wrote some rows: run `tidemill rebuild`.", "warn"]);
    showHealth(...(status.problems.length ? ["not healthy", "bad"] : ["healthy", "good"]), problems);
    if (content) put(main, content);
    main.classList.remove("frozen");
    drawn = page;
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return (drawn = null), askForToken("That is not the token.");
    showHealth("out of reach", "bad", [[error.message, "bad"]]);
    main.classList.add("frozen");
  }
  timer = setTimeout(refresh, REFRESH_MS);
}

addEventListener("hashchange", () => ((drawn = null), refresh()));
refresh();
