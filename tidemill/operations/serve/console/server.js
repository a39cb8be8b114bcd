// Requests to `tidemill serve`.

import { html } from "./dom.js";

const PATIENCE_MS = 30000;

// An id may have more digits than a JavaScript number holds.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

// A header takes bytes, and `fetch` throws on any other character, such as a pasted dash.
const bearer = (token) => `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;

export async function request(path, { body, patience = PATIENCE_MS } = {}) {
  const token = sessionStorage.getItem(path.startsWith("/control") ? "control" : "token");
  const headers = { ...(token && { Authorization: bearer(token) }), ...(body && { "Content-Type": "application/json" }) };
  const options = { headers, method: body ? "POST" : "GET", body: JSON.stringify(body), signal: AbortSignal.timeout(patience) };
  let answer, text;
  try {
    answer = await fetch(path, options);
    text = await answer.text();
  } catch {
    throw new Error("tidemill serve does not answer");
  }
  const json = answer.headers.get("Content-Type")?.includes("json") ? JSON.parse(text, exact) : { detail: text };
  if (!answer.ok) throw Object.assign(new Error(json.detail), { status: answer.status });
  return { json, text, age: Number(answer.headers.get("Age")) };
}

export async function get(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return (await request(given.size ? `${path}?${given}` : path)).json;
}

export const post = async (path, body = {}) => (await request(path, { body })).json;

// Turn a refusal into {problem}, for the page to show. An outage or a wrong token is not the page's.
export const orProblem = (promise) =>
  promise.catch((error) => {
    if (!error.status || [401, 503].includes(error.status)) throw error;
    return { problem: error.message };
  });

// A plain link would not carry the token.
export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  html("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export const redraw = () => dispatchEvent(new Event("redraw"));
