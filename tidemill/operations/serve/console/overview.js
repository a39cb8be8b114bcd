import { chart } from "./chart.js";
import { card, code, get, html, number, pill, span, table, tight, time } from "./dom.js";
import { graph } from "./graph.js";

const KEPT_MS = 900000;
const TONES = { alive: "good", finished: "dim", stopped: "warn", lost: "bad", failed: "bad" };
let samples = [];

const sum = (values) => values.reduce((total, value) => total + value, 0);
const tile = (title, figure, note, tone = "") =>
  card(title, html("div", { class: `figure ${tone}` }, figure), html("div", { class: "dim" }, note));

function tiles(status) {
  const alive = status.workers.filter(({ state }) => state === "alive");
  const hits = status.cache_hits == null ? "" : `, ${Math.round(100 * status.cache_hits)}% cache hits`;
  const last = status.verified, wrong = last ? last.wrong - last.repaired : 0;
  const unsent = sum(Object.values(status.unsent_alerts));
  const rows = sum(Object.values(status.receivers).map(({ backlog }) => backlog));
  const since = status.versions[0] ? `version ${status.versions[0].id}` : "no version yet";
  const records = sum(Object.values(status.sources).map(({ rate }) => rate));
  return html("div", { class: "tiles" },
    tile("Lag", span(status.lag_s), status.lag_s == null ? "no stream is being followed" : `indirect: ${span(status.indirect_lag_s)}`),
    tile("Records a second", number(records), `${number(status.rows_rate)} rows${hits}`),
    tile("Workers", `${alive.length}`, since),
    tile("Dead letters", number(status.dead_letters), "records passed by", status.dead_letters ? "warn" : ""),
    tile("Waiting", number(status.fanouts + unsent + rows), `${status.fanouts} fan-outs, ${number(unsent)} alerts, ${number(rows)} rows`),
    tile("Last verify", last ? `${number(wrong)} wrong` : "–", last ? time(last.time) : "never run", last ? (wrong ? "bad" : "good") : ""),
  );
}

function dump({ command, stage, is_running, done, read, written, refusal }) {
  if (refusal) return card(`${command}: refused`, html("p", {}, `It has changed nothing: ${refusal}`));
  return card(`${command}: ${stage} pass`,
    html("progress", { value: done ?? 0, max: 1 }),
    html("p", {}, pill(is_running ? "running" : "stopped", is_running ? "good" : "bad"),
      ` ${Math.round(100 * done)}% of this pass's tasks are done. ${number(read)} records read, ${number(written)} rows written.`),
  );
}

function receivers({ receivers, workers }) {
  const troubles = workers.flatMap((worker) => worker.troubles);
  const state = (name, each) => {
    if (each.is_filling) return pill("being filled", "warn");
    const isFailing = each.problems.length || troubles.some((text) => text.startsWith(`the receiver ${name}:`));
    return isFailing ? pill("failing", "bad") : pill("following", "good");
  };
  const rows = Object.entries(receivers).map(([name, each]) =>
    [code(name), code(each.table), state(name, each), number(each.backlog), tight(span(each.lag_s)), number(each.rejected)]);
  return rows.length ? card("Receivers", table(["Receiver", "Table", "State", "Backlog", "Lag", "Rejected"], rows, "")) : null;
}

export async function overview(status) {
  const [job, newer] = await Promise.all([get("/graph"), get(`/history?after=${samples.at(-1)?.time ?? 0}`)]);
  samples = [...samples, ...newer].filter((sample) => sample.time > status.time - KEPT_MS);
  const workers = status.workers.map((each) => [
    code(`${each.host} pid ${each.pid}`),
    pill(each.state, TONES[each.state]),
    `${Math.round(100 * each.buffer)}%`,
    code(each.hot_keys.join("\n") || "–"),
  ]);
  const partitions = status.partitions.map((each) => [code(each.name || each.input), tight(each.position), tight(span(each.lag_s))]);
  const throughput = [{ field: "records", tone: "good" }, { field: "rows", tone: "warn" }];
  const legend = [html("span", { class: "good" }, "Records"), " and ", html("span", { class: "warn" }, "rows"), " a second"];
  return [
    tiles(status),
    status.dump && dump(status.dump),
    card("Records a second, and the time for each", graph(job, status)),
    html("div", { class: "pair" },
      card("Lag", chart(samples, [{ field: "lag_s", tone: "good" }], span)),
      card(legend, chart(samples, throughput, number)),
    ),
    receivers(status),
    html("div", { class: "pair" },
      card("Partitions", table(["Partition", "Position", "Lag"], partitions, "No stream has run.")),
      card("Workers", table(["Process", "State", "Buffer", "Hot keys"], workers, "No worker has reported.")),
    ),
  ];
}
