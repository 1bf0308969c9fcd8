// The server's JSON API, and the addresses of its pages.

import { byId } from "./dom.js";

export const isWritable = Boolean(document.body.dataset.writable);

export function query(fields) {
  const pairs = Object.entries(fields).filter(([, value]) => value !== "" && value != null);
  // A query may hold these two as they are, and places read better with them.
  return String(new URLSearchParams(pairs)).replaceAll("%3A", ":").replaceAll("%40", "@");
}

async function request(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error("The server does not answer. Is forkpoint ui still running?");
  }
  const body = await response.json().catch(() => ({ message: response.statusText }));
  if (response.ok) return body;
  throw Object.assign(new Error(body.message), { field: body.field, status: response.status });
}

export const get = (name, fields = {}) => request(`/api/${name}?${query(fields)}`);

export const post = (name, body) =>
  request(`/api/${name}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  });

/** Call `check` again and again while the tab is visible. It returns true to be called sooner. */
export function watch(check) {
  async function again() {
    let isBusy = false;
    try {
      if (!document.hidden) isBusy = await check();
      byId("connection").hidden = true;
    } catch (error) {
      Object.assign(byId("connection"), { hidden: false, title: error.message });
    }
    setTimeout(again, isBusy ? 400 : 1000);
  }
  setTimeout(again, 400);
}

/** A thread id may hold "@", but the part of a place that names the checkpoint never does. */
export const refOf = (place) => place.slice(place.lastIndexOf("@") + 1);
export const threadOf = (place) => place.slice(0, place.lastIndexOf("@"));

export const threadUrl = (id, at) => `/thread?${query({ id, at })}`;
export const placeUrl = (place) => threadUrl(threadOf(place), refOf(place));
export const compareUrl = (a, b) => `/compare?${query({ a, b })}`;
