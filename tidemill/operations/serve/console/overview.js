import { chart } from "./chart.js";
import { html } from "./dom.js";
import { ago, counted, number, percent, span, time, whole } from "./format.js";
import { graph, receiver } from "./graph.js";
import { card, code, keyed, note, pair, pill, prose, scrolling, table, tight } from "./parts.js";
import { get } from "./server.js";

const KEPT_MS = 900000, GAP_MS = 15000;
const TONES = { alive: "good", finished: "dim", paused: "warn", stopped: "warn", lost: "bad", failed: "bad" };
let samples = [];

const sum = (values) => values.reduce((total, value) => total + value, 0);
const tile = (title, figure, text, tone = "") =>
  card(title, html("div", { class: `figure ${tone}` }, figure), html("div", { class: "dim" }, text));

function tiles(status) {
  const alive = status.workers.filter(({ state }) => state === "alive");
  const hits = status.cache_hits == null ? "" : `, ${percent(status.cache_hits)} cache hits`;
  const last = status.verified, wrong = last ? last.wrong - last.repaired : 0;
  const unsent = sum(Object.values(status.unsent_alerts));
  const rows = sum(Object.values(status.receivers).map(({ backlog }) => backlog));
  const since = status.versions[0] ? `version ${status.versions[0].id}` : "no version yet";
  const records = sum(Object.values(status.sources).map(({ rate }) => rate));
  const unknown = alive.length ? "not known yet" : "no stream is being followed";
  return html("div", { class: "tiles", "data-key": "tiles" },
    tile("Lag", span(status.lag_s), status.lag_s == null ? unknown : `indirect: ${span(status.indirect_lag_s)}`),
    tile("Records a second", number(records), `${number(status.rows_rate)} rows${hits}`),
    tile("Workers", `${alive.length}`, since),
    tile("Dead letters", number(status.dead_letters), "records passed by", status.dead_letters ? "warn" : ""),
    tile("Waiting", number(status.fanouts + unsent + rows), `${status.fanouts} fan-outs, ${number(unsent)} alerts, ${number(rows)} rows`),
    tile("Last verify", last ? `${number(wrong)} wrong` : "–", last ? ago(last.time, status.time) : "never run", last ? (wrong ? "bad" : "good") : ""),
  );
}

export function dump({ dump, last_dump: last, time: now }) {
  const counts = ({ read, written }) => `${counted(read, "record")} read, ${counted(written, "row")} written.`;
  if (dump?.refusal) return note("lines", pill("refused", "bad"), ` A ${dump.command} has changed nothing: `, prose(dump.refusal));
  if (dump) {
    return [
      note("", pill(...(dump.is_running ? ["running", "good"] : ["stopped", "bad"])),
        ` ${dump.command}: ${dump.stage} pass, with ${percent(dump.done ?? 0)} of its tasks done. ${counts(dump)}`),
      html("progress", { value: dump.done ?? 0, max: 1, "aria-label": "This pass" }),
    ];
  }
  return last && note("", pill("finished", "good"),
    ` A ${last.command} ended at ${time(last.ended)}, ${ago(last.ended, now)}, after ${span((last.ended - last.started) / 1000)}. ${counts(last)}`);
}

function receivers(status) {
  const rows = Object.keys({ ...status.receivers, ...status.unsent_alerts }).map((name) => {
    const { waiting, lag, tone, mark } = receiver(name, status), ofRows = status.receivers[name];
    const state = pill(mark ?? "following", { failing: "bad", slow: "warn" }[tone] ?? "good");
    return keyed(name, [code(name), ofRows ? code(ofRows.table) : "alerts", state, whole(waiting), tight(span(lag)), whole(ofRows?.rejected ?? 0)]);
  });
  return rows.length > 0 && card("Receivers", table(["Receiver", "Takes", "State", "Backlog", "Lag", "Rejected"], rows));
}

export function workers(status) {
  const rows = status.workers.map((each) => keyed(each.id, [
    tight(code(each.id)),
    code(`${each.host} pid ${each.pid}`),
    pill(each.state, TONES[each.state]),
    percent(each.buffer),
    code(each.hot_keys.join("\n") || "–"),
  ]));
  return table(["Worker", "Process", "State", "Buffer", "Hot keys"], rows, "No worker has reported.");
}

function history(label, format, ...series) {
  const end = samples.at(-1)?.time, start = Math.min(samples[0]?.time, end - 60000);
  const lines = series.map(([field, tone]) => ({ tone, points: samples.map((sample) => [sample.time, sample[field]]) }));
  return chart({ label, start, end, gap: GAP_MS, lines, format });
}

export async function overview({ status }) {
  const [job, newer] = await Promise.all([get("/graph"), get("/history", { after: samples.at(-1)?.time ?? 0 })]);
  const last = samples.at(-1)?.time ?? 0;
  samples = [...samples, ...newer.filter((sample) => sample.time > last)].filter((sample) => sample.time > status.time - KEPT_MS);
  const partitions = status.partitions.map((each) =>
    keyed(`${each.input} ${each.name}`, [code(each.name || each.input), code(each.position || "nothing read"), tight(span(each.lag_s))]));
  const legend = [html("span", { class: "good" }, "Records"), " and ", html("span", { class: "warn" }, "rows"), " a second"];
  return [
    tiles(status),
    dump(status) && card("Dump", dump(status)),
    card("The job, with its rates and lags", scrolling(graph(job, status))),
    pair(
      card("Lag", history("Lag", span, ["lag_s", "good"])),
      card(legend, history("Records and rows a second", number, ["records", "good"], ["rows", "warn"])),
    ),
    receivers(status),
    pair(
      card("Partitions", table(["Partition", "Applied up to", "Lag"], partitions, "No stream has run.")),
      card("Workers", workers(status)),
    ),
  ];
}
