// The server's JSON API, and whether the server, the sign-in and the database answer.

import { query } from "./address.js";
import { redraw, useLayoutEffect, useRef } from "./ui.js";

const [SLOW, HEALTH_TIMEOUT, READ_TIMEOUT, RETRY, LONGEST_REST] = [500, 2500, 20000, 1000, 5000];
const NO_SERVER = "The server does not answer. Is forkpoint ui still running?";

export const isWritable = Boolean(document.body.dataset.writable);

export const connection = {
  /** null, or {kind: "server" | "sign-in" | "database", message}. */
  fault: null,
  /** Added to every read. The thread page names its thread here. */
  scope: {},
  /** Counts the times that all fetched data stopped being true. */
  epoch: 0,
};

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Whether the same request may work later. Without a status, it is unknown whether it arrived. */
export const isPassing = (error) => !error.status || error.status === 401 || error.status >= 503;

async function send(url, options, read = (response) => response.json()) {
  let response, body;
  try {
    response = await fetch(url, options);
    if (response.ok) return await read(response);
    body = await response.json();
  } catch {
    throw new Error(NO_SERVER); // A proxy's own error page is no answer either.
  }
  throw Object.assign(new Error(body.message), { field: body.field, status: response.status });
}

let isDiagnosing = false;

/** Find out who is at fault, and keep asking until nobody is. */
async function diagnose() {
  if (isDiagnosing) return;
  isDiagnosing = true;
  do {
    connection.fault = await send("/api/health", { signal: AbortSignal.timeout(HEALTH_TIMEOUT) }).then(
      ({ problem }) => problem && { kind: "database", message: problem },
      ({ status, message }) => ({ kind: status === 401 ? "sign-in" : "server", message }));
    redraw();
    if (connection.fault) await pause(RETRY);
  } while (connection.fault);
  isDiagnosing = false;
}

async function request(url, options, read) {
  const slow = setInterval(diagnose, SLOW);
  try {
    return await send(url, options, read);
  } catch (error) {
    if (isPassing(error)) diagnose();
    throw error;
  } finally {
    clearInterval(slow);
  }
}

export const get = (name, fields = {}) =>
  request(`/api/${name}?${query({ ...connection.scope, ...fields })}`, { signal: AbortSignal.timeout(READ_TIMEOUT) });

export const getFile = (name, fields) =>
  request(`/api/${name}?${query(fields)}`, {}, async (response) =>
    new File([await response.blob()], response.headers.get("content-disposition").split('"')[1]));

/** It is never repeated. `waits` lifts the timeout, for an action that may wait for a lease. */
export const post = (name, body, { waits = false, keepalive = false } = {}) =>
  request(`/api/${name}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
    signal: waits ? null : AbortSignal.timeout(READ_TIMEOUT),
    keepalive,
  });

/** Call `check` again and again while the tab is visible. It returns true to be called sooner. */
export async function watch(check) {
  for (let isFirst = true; ; isFirst = false) {
    const isBusy = (isFirst || !document.hidden) && (await check());
    await pause(isBusy ? 400 : 1000);
  }
}

/**
 * {data, error, isStale} of `load()`, which runs when `key` changes and is retried after a passing
 * failure. Until it answers, `data` is the previous key's and `isStale` is set. A null key loads
 * nothing. With `isLive`, it is loaded again every second, or less often if that is slow.
 */
export function useLoaded(key, load, { isLive = false } = {}) {
  const id = key === null ? null : JSON.stringify([key, connection.epoch]);
  const result = useRef({});
  useLayoutEffect(() => {
    let isWanted = id !== null;
    (async () => {
      while (isWanted) {
        const began = performance.now();
        const outcome = await load().then((data) => ({ data }), (error) => ({ error }));
        if (!isWanted) return;
        const isRetried = outcome.error && isPassing(outcome.error);
        const kept = isRetried && result.current.id === id && result.current.data;
        result.current = kept ? result.current : { ...outcome, id };
        redraw();
        if (!isRetried && !isLive) return;
        // A costly query must leave the server's time to the run that it is about.
        const rest = outcome.error ? 0 : Math.min(10 * (performance.now() - began), LONGEST_REST);
        do await pause(Math.max(RETRY, rest)); while (document.hidden && isWanted);
      }
    })();
    return () => (isWanted = false);
  }, [id]);
  if (id === null) return {};
  return result.current.id === id ? result.current : { data: result.current.data, isStale: true };
}

/** `useLoaded` for one GET request. Null fields ask for nothing. */
export const useGet = (name, fields, options) => useLoaded(fields && [name, fields], () => get(name, fields), options);
