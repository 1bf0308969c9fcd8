// The address holds the user's whole place, so that Back, a reload and a copied link all keep it.

import { redraw } from "./ui.js";

export function query(fields) {
  const pairs = Object.entries(fields)
    .flatMap(([name, value]) => [value].flat().map((each) => [name, each]))
    .filter(([, value]) => value !== "" && value != null);
  // A query may hold these two as they are, and places read better with them.
  return String(new URLSearchParams(pairs)).replaceAll("%3A", ":").replaceAll("%40", "@");
}

const read = () => Object.fromEntries(new URLSearchParams(location.search));
let fields = read();
let lateWrite = null;

export const address = {
  get: (name) => fields[name] ?? "",
  number: (name) => Math.max(0, parseInt(fields[name]) || 0),
  /** This page's address with some fields changed. An empty one is left out. */
  with: (changes) => `${location.pathname}?${query({ ...fields, ...changes })}`.replace(/\?$/, ""),

  /** With `push`, Back returns to the place before. */
  set(changes, { push = false } = {}) {
    const [before, url] = [address.with({}), address.with(changes)];
    fields = { ...fields, ...changes };
    if (url === before) return;
    history[push ? "pushState" : "replaceState"](null, "", url);
    // Browsers drop a flood of writes, as from a held key, so make sure of the last.
    clearTimeout(lateWrite);
    if (location.pathname + location.search !== url) lateWrite = setTimeout(insist, 500);
    redraw();
  },
};

function insist() {
  history.replaceState(null, "", address.with({}));
  if (String(new URL(address.with({}), location)) !== location.href) lateWrite = setTimeout(insist, 500);
}

addEventListener("popstate", () => {
  fields = read();
  redraw();
});

/** A thread id may hold "@", but the part of a place that names the checkpoint never does. */
export const refOf = (place) => place.slice(place.lastIndexOf("@") + 1);
export const threadOf = (place) => place.slice(0, place.lastIndexOf("@"));

export const threadUrl = (id, at) => `/thread?${query({ id, at })}`;
export const placeUrl = (place) => threadUrl(threadOf(place), refOf(place));
export const compareUrl = (a, b, thread) => `/compare?${query({ a, b, thread })}`;
/** The thread list as this tab last had it. */
export const listUrl = () => sessionStorage.getItem("forkpoint-list") ?? "/";
