import { svg } from "./dom.js";
import { number, span } from "./format.js";

const WIDTH = 150, HEIGHT = 58, COLUMN = 196, GAP = 16, SWEEPS = 6;

// Lay the boxes out in columns. An arrow has a thin place of its own in each column that it crosses.
function layOut({ boxes, arrows }) {
  const places = new Map(boxes.map((box) => [box.id, { box, column: 0, height: HEIGHT, near: [] }]));
  const flows = arrows.filter((arrow) => !arrow.is_read);
  for (const _ of boxes) {
    for (const { start, end } of flows) {
      places.get(end).column = Math.max(places.get(end).column, places.get(start).column + 1);
    }
  }
  for (const [id, place] of places) {
    const readers = arrows.filter(({ start }) => start === id).map(({ end }) => places.get(end).column - 1);
    if (place.box.kind === "source" && readers.length) place.column = Math.max(place.column, Math.min(...readers));
  }
  const all = [...places.values()];
  const routes = arrows.map((arrow) => {
    const route = [places.get(arrow.start)], end = places.get(arrow.end);
    while (route.at(-1).column + 1 < end.column) {
      route.push({ column: route.at(-1).column + 1, height: 0, near: [] });
      all.push(route.at(-1));
    }
    route.push(end);
    route.slice(1).forEach((place, at) => {
      if (place.column > route[at].column) place.near.push(route[at]), route[at].near.push(place);
    });
    return { arrow, route };
  });
  const columns = [];
  for (const place of all) (columns[place.column] ??= []).push(place);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    for (const column of sweep % 2 ? columns.toReversed() : columns) settle(column ?? []);
  }
  return { all, routes, width: (columns.length - 1) * COLUMN + WIDTH };
}

// Move each place towards its neighbours, and then apart from the others in its column.
function settle(column) {
  const mean = (values) => values.reduce((sum, value) => sum + value, 0) / (values.length || 1);
  for (const place of column) place.wish = mean(place.near.map(({ y }) => y).filter((y) => y != null));
  column.sort((a, b) => a.wish - b.wish);
  let free = -Infinity;
  for (const place of column) {
    place.y = Math.max(place.wish, free + place.height / 2);
    free = place.y + place.height / 2 + GAP;
  }
  const drift = mean(column.map(({ y, wish }) => y - wish));
  for (const place of column) place.y -= drift;
}

function upstream(name, status) {
  const partitions = status.partitions.filter((each) => each.upstream === name), lags = partitions.map((each) => each.lag_s).filter(Number.isFinite);
  const isRead = status.workers.some((worker) => worker.state === "alive" && partitions.some(({ input }) => input === worker.input));
  const text = lags.length ? `lag ${span(Math.max(...lags))}` : isRead ? "lag not known" : "not followed";
  return { rate: Number(isRead), text, ...(lags.length > 0 && !isRead && { tone: "failing", mark: "not followed" }) };
}

function audit(name, { audit }) {
  const text = `lag ${span(audit?.lag_s[name])} · ${number(audit?.checked ?? 0)} rows`;
  return { text, ...(audit?.drift && { tone: "failing", mark: `${number(audit.drift)} differ` }) };
}

export function receiver(name, status) {
  const rows = status.receivers[name], troubles = status.workers.flatMap((worker) => worker.troubles);
  const isFailing = rows?.problems.length || troubles.some((text) => text.startsWith(`the receiver ${name}:`));
  const waiting = rows?.backlog ?? status.unsent_alerts[name] ?? 0, lag = rows?.lag_s ?? status.alert_lag_s[name];
  const state = rows?.is_filling ? { tone: "slow", mark: "being filled" } : {};
  return { waiting, lag, text: `lag ${span(lag)} · ${number(waiting)} wait`, ...(isFailing ? { tone: "failing", mark: "failing" } : state) };
}

function figures(box, status) {
  const outside = { upstream, audit, receiver }[box.kind];
  if (outside) return outside(box.label, status);
  const source = box.kind === "source" && status.sources[box.label];
  if (source) return { rate: source.rate, text: `${number(source.rate)}/s` };
  const step = status.steps[box.label];
  if (!step) return { rate: 0, text: "" };
  const text = `${number(step.rate)}/s · ${span(step.seconds / (step.calls || 1))}`;
  if (step.errors) return { rate: step.rate, text, tone: "failing", mark: `${number(step.errors)} failed` };
  const isSlowest = box.label === status.slowest_step;
  return { rate: step.rate, text, tone: isSlowest ? "slow" : "", mark: isSlowest ? "slowest" : "" };
}

export function graph(job, status) {
  const { all, routes, width } = layOut(job);
  const top = Math.min(...all.map(({ y, height }) => y - height / 2)) - GAP;
  const bottom = Math.max(...all.map(({ y, height }) => y + height / 2)) + 4;
  const short = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

  const lines = routes.map(({ arrow, route }) => {
    const legs = route.slice(1).map((to, at) => {
      const from = route[at], left = from.column * COLUMN + WIDTH, right = to.column * COLUMN;
      const bend = right > left ? (right - left) / 2 : COLUMN;
      return `C${left + bend} ${from.y} ${right - bend} ${to.y} ${right} ${to.y}${to.box ? "" : `h${WIDTH}`}`;
    });
    const isBusy = !arrow.is_read && figures(route[0].box, status).rate > 0;
    const d = `M${route[0].column * COLUMN + WIDTH} ${route[0].y}${legs.join("")}`;
    return svg("path", { d, class: `arrow ${arrow.is_read ? "read" : ""} ${isBusy ? "busy" : ""}` });
  });
  const boxes = all.filter(({ box }) => box).map(({ box, column, y }) => {
    const { text, tone, mark } = figures(box, status), shift = text ? 0 : 8;
    return svg("g", { class: `${box.kind} ${tone ?? ""}`, transform: `translate(${column * COLUMN} ${y - HEIGHT / 2})` },
      svg("title", {}, `${box.name} (${box.use || box.kind})`),
      svg("rect", { width: WIDTH, height: HEIGHT, rx: 9 }),
      svg("text", { class: "name", x: 11, y: 19 + shift }, short(box.name, 16)),
      svg("text", { class: "small", x: 11, y: 34 + shift }, short(box.use || box.kind, 21)),
      svg("text", { class: "small", x: 11, y: 49 }, text),
      svg("text", { class: "small mark", x: WIDTH - 4, y: -4, "text-anchor": "end" }, mark),
    );
  });
  const wide = width + 8;
  const viewBox = `${(width - wide) / 2} ${top} ${wide} ${bottom - top}`;
  // It shrinks to fit, but only while its text can be read. Then it scrolls.
  const size = Math.min(1.1 * wide, Math.max(0.72 * wide, innerWidth - 110));
  return svg("svg", { class: "graph", viewBox, width: size, role: "img", "aria-label": "The job's graph" }, lines, boxes);
}
