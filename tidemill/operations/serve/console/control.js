// Acting on the job: the control token, and the commands that the server runs for the page.

import { html } from "./dom.js";
import { span, time } from "./format.js";
import { button, card, choice, dim, field, form, note, pill, prose, row } from "./parts.js";
import { get, post, redraw } from "./server.js";

const STOPPED = ["stopped", "warn"];

let isWrong = false;
let latest = null; // this tab's last action: its run's {id, started}, or {problem}. Once it `isOver`, it goes with the page

addEventListener("hashchange", () => latest?.isOver && (latest = null));

// Return {named, runs}, or null without the right token.
export async function loadControl(server) {
  if (!server.control || !sessionStorage.getItem("control")) return null;
  try {
    return await get("/control");
  } catch (error) {
    if (error.status !== 401) throw error;
    isWrong = sessionStorage.getItem("control") !== sessionStorage.getItem("token") || isWrong;
    sessionStorage.removeItem("control");
    return null;
  }
}

// What stands in the place of the controls while they cannot be used.
export function locked(server) {
  if (!server.control) return note("dim", prose("Control is off. To act from here, start `tidemill serve` with `--control`."));
  const unlock = ({ token }, element) => {
    isWrong = token.trim() === sessionStorage.getItem("token");
    sessionStorage.setItem("control", token.trim());
    element.reset();
    redraw();
  };
  return [
    form("Unlock", unlock, field("Control token", "token", { type: "password", required: true })),
    isWrong && note("bad", "Wrong token."),
  ];
}

// Return the run that it has started, if any.
export async function act(path, body, question) {
  if (question && !confirm(question)) return null;
  return reporting(async () => {
    const run = await post(`/control${path}`, body);
    latest = { id: run.id, started: run.started };
    return run;
  });
}

export async function reporting(action) {
  try {
    return await action();
  } catch (error) {
    latest = { problem: error.message, isOver: true };
    return null;
  } finally {
    redraw();
  }
}

export const action = (text, path, body, question, more) => button(text, () => act(path, body, question), more);

export const findRun = (control, run) => control?.runs.find(({ id, started }) => id === run?.id && started === run.started);

export function outcome({ exit_code }) {
  const [text, tone] = { null: ["running", "warn"], 0: ["done", "good"], 130: STOPPED, "-15": STOPPED }[exit_code] ?? ["failed", "bad"];
  return pill(text, tone);
}

export const output = (run) => run.output && html("pre", { tabindex: 0, "aria-label": `Output of ${run.title}` }, run.output);
export const duration = (run) => dim(run.ended ? `${time(run.started)}, in ${span((run.ended - run.started) / 1000)}` : `since ${time(run.started)}`);

export function notice(control) {
  const run = findRun(control, latest);
  if (!run && !latest?.problem) return null;
  latest.isOver ||= run.ended > 0 || run.title.startsWith("start");
  const dismiss = button("Dismiss", () => ((latest = null), redraw()), { class: "quiet" });
  if (!run) return card("", row(pill("failed", "bad"), html("span", { class: "grow" }, prose(latest.problem)), dismiss));
  const last = run.exit_code ? run.output : run.output.split("\n").at(-1);
  return card("", row(outcome(run), html("code", { class: "grow" }, run.title), dismiss), output({ ...run, output: last }));
}

// Some commands may need a snapshot, or a cluster. Only a dump in the profile can say which.
export function dumpChoice(control, label, ifNone, chosen = "", more = {}) {
  const dumps = Object.keys(control.named).filter((name) => control.named[name] === "dump");
  return dumps.length > 0 && choice(label, "dump", [["", ifNone], ...dumps], chosen, more);
}
