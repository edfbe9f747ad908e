// Requests to the server. The token lasts as long as the tab, and is never put in an address.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function useToken(token) {
  sessionStorage.setItem("token", token);
}

export const hasToken = () => sessionStorage.getItem("token") !== null;

async function request(path, options = {}) {
  const headers = { ...options.headers };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem("token")}`;
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw new ApiError("the server cannot be reached", 0);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.error ?? `the server answered ${response.status}`, response.status);
}

export async function get(path, query = {}) {
  return (await request(`${path}?${new URLSearchParams(query)}`)).json();
}

export async function getBlob(path) {
  return (await request(path)).blob();
}

export async function post(path, content) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(content) })).json();
}

export async function sendPhoto(path, file) {
  const body = new FormData();
  body.append("file", file, file.name);
  return (await request(path, { method: "POST", body })).json();
}

export async function remove(path) {
  await request(path, { method: "DELETE" });
}

const REQUESTS_AT_ONCE = 3;

/** Run `work` on every item, a few at a time, which leaves connections free for the rest. */
export async function forEachInTurn(items, work) {
  const rest = items.values();
  const worker = async () => {
    for (const item of rest) await work(item);
  };
  await Promise.all(Array.from({ length: REQUESTS_AT_ONCE }, worker));
}
