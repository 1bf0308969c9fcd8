// The front page: the list of threads, under the workers' queue.

import { address } from "./address.js";
import { useGet } from "./api.js";
import { mount } from "./frame.js";
import { Queue, RUNS_PER_PAGE } from "./queue.js";
import { Pager, Row, Table } from "./table.js";
import { Empty, Notice, Pill, Segments, html, isTyping, moveFocus, useLayoutEffect } from "./ui.js";
import { count, explained, isUnowned, nodeName, number } from "./wording.js";

const PAGE = 50;
/** Each is a field of the address and a parameter of /api/threads. */
const FILTERS = ["search", "status", "older_than", "since", "where"];
const STATUSES = [["", "All"], ...["Failed", "Paused", "Running", "Stalled", "Done"].map((name) => [name.toLowerCase(), name])];
/** Each value is a filter and what it is set to. */
const TIMES = [
  ["", "Any time"], ["since PT1H", "In the last hour"], ["since P1D", "In the last day"], ["since P7D", "In the last 7 days"], ["date", "Since a date…"],
  ["older_than 3600", "Older than an hour"], ["older_than 86400", "Older than a day"], ["older_than 2592000", "Older than 30 days"],
];
const hasQueue = Boolean(document.getElementById("view").dataset.queue);

const filter = (name, value) => address.set({ [name]: value, offset: "", runs: "" });

/** A time as a datetime-local field has it. The address has it in UTC, so that a link means the same anywhere. */
const local = (time) => new Date(time - time.getTimezoneOffset() * 60000).toISOString().slice(0, 16);

function Times() {
  const [since, name] = [address.get("since"), ["since", "older_than"].find(address.get)];
  const date = /^\d{4}-/.test(since) && !isNaN(new Date(since)) && new Date(since);
  const chosen = date ? "date" : name ? `${name} ${address.get(name)}` : "";
  function choose({ target: { value } }) {
    const [name, given] = value === "date" ? ["since", new Date(new Date().setHours(0, 0, 0, 0)).toISOString()] : value.split(" ");
    address.set({ since: "", older_than: "" });
    if (name) filter(name, given);
  }
  return html`
    <select name="time" aria-label="Last run" onChange=${choose}>
      ${TIMES.map(([value, text]) => html`<option value=${value} selected=${value === chosen}>${text}</option>`)}
    </select>
    ${date && html`
      <input type="datetime-local" aria-label="Since" defaultValue=${local(date)} max="9000-01-01T00:00"
        onChange=${({ target: { value } }) => value && filter("since", new Date(value).toISOString())} />`}`;
}

function SavedBacktest() {
  const { data } = useGet("backtest", {});
  const counts = Object.entries(data?.counts ?? {}).map(([outcome, n]) => `${number(n)} ${outcome}`).join(", ");
  return data && html`<${Notice} title="This is a saved backtest: ${counts}" buttons=${html`<a class="button" href="/backtest">Open the report</a>`} />`;
}

const Filters = () => html`
  <form id="filters" class="filters" role="search" onSubmit=${(event) => event.preventDefault()}>
    <input type="search" name="search" aria-label="Search threads" placeholder="Search ids, nodes and errors" autocomplete="off"
      value=${address.get("search")} onInput=${(event) => filter("search", event.target.value)} />
    <${Segments} name="status" label="Status" options=${STATUSES} chosen=${address.get("status")} choose=${(status) => filter("status", status)} />
    <${Times} />
    <input name="where" class="code" key=${address.get("where")} aria-label="Metadata" placeholder="Metadata: user=u7" title="key=value, separated by commas. Press Enter."
      autocomplete="off" defaultValue=${address.get("where")} onChange=${(event) => filter("where", event.target.value.trim())} />
  </form>`;

function Nothing() {
  if ([...FILTERS, "offset"].some(address.get)) {
    return html`<${Empty} title="No thread matches"><a class="button" href="/">Clear the filters</a><//>`;
  }
  return html`
    <${Empty} title="No threads yet">
      <p>A thread appears here as soon as a graph runs on this database. To see one:</p><pre>forkpoint demo --ui</pre>
    <//>`;
}

function Threads({ data, error, isStale }) {
  if (error) return html`<${Empty} title="The threads cannot be listed"><p>${error.message}</p><//>`;
  if (!data) return null;
  const [{ threads, more }, offset] = [data, address.number("offset")];
  if (!threads.length) return html`<${Nothing} />`;
  return html`
    <${Table} headings=${["Thread", "Status", "Last node", "Error", "Last run"]} isStale=${isStale}>
      ${threads.map(({ thread_id: id, status, node, error, updated_at: time }) => html`
        <${Row} key=${id} id=${id} time=${time}>
          <td class="status"><${Pill} status=${status} /></td>
          <td class="node code">${nodeName(node)}</td>
          <td class="error ${isUnowned(error) ? "unowned" : ""}" title=${error}>${explained(error)}</td>
        <//>`)}
    <//>
    <${Pager} name="offset" size=${PAGE} more=${more} labels=${["Newer", "Older"]}>
      ${offset || more ? `${number(offset + 1)}–${number(offset + threads.length)}` : count(threads.length, "thread")}
    <//>`;
}

/** The browser would restore the scroll position before the rows have arrived. */
function useKeptPlace(isLoaded) {
  const url = address.with({});
  useLayoutEffect(() => {
    if (!isLoaded) return;
    const key = `forkpoint-scroll ${url}`;
    const keep = () => url === address.with({}) && sessionStorage.setItem(key, scrollY);
    if (sessionStorage.getItem(key)) scrollTo(0, sessionStorage.getItem(key));
    sessionStorage.setItem("forkpoint-list", url);
    addEventListener("pagehide", keep);
    return () => removeEventListener("pagehide", keep);
  }, [isLoaded, url]);
}

function Main() {
  const filters = Object.fromEntries(FILTERS.map((name) => [name, address.get(name)]));
  const threads = useGet("threads", { ...filters, where: filters.where.split(/,(?=[^,]*=)/).map((term) => term.trim()), offset: address.number("offset"), limit: PAGE }, { isLive: true });
  const wanted = { search: filters.search, offset: address.number("runs"), limit: RUNS_PER_PAGE };
  const runs = useGet("runs", hasQueue ? wanted : null, { isLive: true });
  useKeptPlace(!threads.isStale && !runs.isStale);
  return html`
    <main id="main" class="page">
      <h1>Threads</h1>
      <${SavedBacktest} />
      <${Filters} />
      <${Queue} ...${runs} />
      <section id="threads" aria-label="Threads"><${Threads} ...${threads} /></section>
    </main>`;
}

document.addEventListener("keydown", (event) => {
  const [step, search] = [{ ArrowDown: 1, ArrowUp: -1 }[event.key], document.querySelector("[type=search]")];
  if (event.key === "/" && !isTyping(event)) search.focus();
  else if (step && (event.target === search || !event.target.matches("input, select"))) moveFocus(".id a", step);
  else return;
  event.preventDefault();
});

history.scrollRestoration = "manual";
mount({ Main, Tools: () => html`<a class="button quiet" href="/api">API</a>` });
