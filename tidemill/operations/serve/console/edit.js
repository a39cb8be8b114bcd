// Edit the variables and rules: check as you type, plan, publish, and take the patch home.

import { act, dumpChoice, findRun, locked, outcome, output, reporting } from "./control.js";
import { html } from "./dom.js";
import { plan } from "./plan.js";
import { button, card, code, empty, keyed, moment, note, pair, pill, prose, row, table, tight } from "./parts.js";
import { get, orProblem, post, redraw, request, save } from "./server.js";
import { thresholds } from "./thresholds.js";

const TYPING_MS = 300;

// The draft outlives a reload. `original` is the text of the version that it is `based_on`.
let draft = JSON.parse(sessionStorage.getItem("draft"));
let checked = {}, planned = {}, published = null, dump = "", typing;

function change(fields) {
  draft = { ...draft, ...fields };
  sessionStorage.setItem("draft", JSON.stringify(draft));
}

// A new `serial` makes a new text area, since a redraw leaves typed text alone.
const startFrom = ({ version, text }) => change({ based_on: version, original: text, text, serial: Date.now() });
const body = () => ({ based_on: draft.based_on, text: draft.text, dump });
const isOfDraft = ({ asked }) => asked === JSON.stringify(body());

export async function edit({ status, server, control }) {
  if (!control) return card("Edit variables and rules", locked(server));
  const [running, tables] = await Promise.all([orProblem(get("/control/edit")), get("/tables")]);
  if (running.problem) return card("Edit variables and rules", empty(prose(running.problem)));
  const isOurs = published?.text === draft?.text && findRun(control, published?.run)?.exit_code === 0;
  if (!draft || (draft.based_on !== running.version && (isOurs || [draft.original, running.text].includes(draft.text)))) {
    startFrom(running);
    published = null;
  }
  if (!isOfDraft(checked)) {
    const asked = JSON.stringify(body()), found = await orProblem(post("/control/edit/check", body()));
    checked = { asked, mistakes: found.problem ? [{ text: found.problem }] : found };
  }
  const isBehind = draft.based_on !== running.version, isPublishing = findRun(control, published?.run)?.ended === 0;
  const run = isOfDraft(planned) && findRun(control, planned.run);
  return [
    isBehind && !isPublishing && conflict(running),
    editor(status, control, !isBehind && !isPublishing, run),
    run && card("What it would change", run.plan ? plan(run.plan, tables) : [outcome(run), output(run)]),
    pair(await thresholds(tables, status), versions(status)),
  ];
}

const conflict = (running) => card("Another version has been published",
  note("warn", `You began from ${draft.based_on}, and the store now runs ${running.version}, which has this:`),
  html("pre", { tabindex: 0 }, running.text),
  row(
    button("Start again from it", () => confirm("Discard your text?") && (startFrom(running), redraw())),
    button("Put my text in its place", () => (change({ based_on: running.version, original: running.text }), redraw()), { class: "danger" }),
  ),
);

function editor(status, control, isCurrent, run) {
  const oninput = ({ target }) => {
    change({ text: target.value });
    for (const each of target.closest("section").querySelectorAll("[data-key=Publish]")) each.disabled = true;
    clearTimeout(typing);
    typing = setTimeout(redraw, TYPING_MS);
  };
  const lines = draft.text.split("\n"), wrong = new Set(checked.mistakes.map(({ line }) => line));
  const isChanged = draft.text !== draft.original, isFine = isCurrent && !checked.mistakes.length;
  const attributes = { "aria-label": "Variables and rules", "data-key": draft.serial, rows: lines.length + 1, wrap: "off", spellcheck: "false", autocapitalize: "off" };
  const start = async () => (planned = { asked: JSON.stringify(body()), run: await act("/edit/plan", body()) }, redraw());
  const publish = async () => {
    const text = draft.text, run = await act("/edit/publish", body(), "Put this version live, and rebuild what it changes?");
    published = { text, run };
  };
  const patch = () => reporting(async () => save(`${status.job}.patch`, (await request("/control/edit/patch", { body: body() })).text));
  const discard = () => confirm("Discard your text?") && (startFrom({ version: draft.based_on, text: draft.original }), redraw());
  return card(["Variables and rules of version ", code(draft.based_on)],
    html("div", { class: "editor" },
      html("div", { class: "gutter", "aria-hidden": "true" }, lines.map((_, at) => html("div", { class: wrong.has(at + 1) ? "bad" : null }, at + 1))),
      html("textarea", { ...attributes, oninput, placeholder: "variables:\n  …\nrules:\n  …" }, draft.text),
    ),
    html("div", { id: "mistakes", "aria-live": "polite" }, checked.mistakes.map(mistake), isChanged && !checked.mistakes.length && note("good", "No mistakes.")),
    row(
      button("Plan", start, { disabled: !(isFine && isChanged) }),
      button("Publish", publish, { disabled: !(isFine && isChanged && run?.exit_code === 0), title: "Plan it first" }),
      button("Download the patch", patch, { class: "quiet", disabled: !(isFine && (isChanged || status.versions[0]?.base)) }),
      button("Discard", discard, { class: "quiet", disabled: !isChanged }),
      dumpChoice(control, "If it needs a snapshot, that of", "none", dump, { onchange: ({ target }) => ((dump = target.value), redraw()) }),
    ),
  );
}

function mistake({ line, text }) {
  const select = () => {
    const area = document.querySelector("textarea"), lines = area.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((length, each) => length + each.length + 1, 0);
    area.focus();
    area.setSelectionRange(start, start + lines[line - 1].length);
  };
  return note("bad", line && [button(`Line ${line}`, select, { class: "quiet" }), " "], prose(text));
}

function versions({ versions: known, time: now }) {
  const lines = known.map(({ id, since, edits }, at) => keyed(`${id} ${since}`, [
    [tight(code(id)), " ", at === 0 && pill("live", "good")],
    moment(since, now),
    Object.keys(edits).join(", ") || "–",
  ]));
  const back = () => act("/rollback", { based_on: known[0].id, dump }, `Roll ${known[0].id} back, and rebuild what it changed?`);
  return card("Versions",
    table(["Version", "Since", "Edits that the repository lacks"], lines),
    known[0]?.base && note("warn", "Until the patch is applied there, a deploy or a dump from the repository is refused."),
    row(button("Roll back", back, { class: "danger", disabled: known.length < 2 })),
  );
}
