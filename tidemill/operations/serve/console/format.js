// Numbers and times as people write them. Every time is in UTC.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]];

export const number = (value) => compact.format(value);
export const whole = (value) => value.toLocaleString("en");
export const counted = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (part) => `${Math.round(100 * part)}%`;

export function time(ms) {
  const date = new Date(ms);
  return isNaN(date) ? String(ms) : date.toISOString().replace("T", " ").replace(/\.\d+Z/, " UTC");
}

export function span(seconds) {
  if (seconds == null) return "–";
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? [];
  return size ? `${number(seconds / size)} ${unit}` : "0 s";
}

export function ago(ms, now) {
  const seconds = Math.round(Math.abs(now - ms) / 1000);
  const [size] = UNITS.find(([size]) => seconds >= 2 * size) ?? [1];
  const rough = seconds < 120 ? `${seconds} s` : span(Math.round(seconds / size) * size).replace(/\.\d+/, "");
  return ms > now + 1000 ? `in ${rough}` : `${rough} ago`;
}
