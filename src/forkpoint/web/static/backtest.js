// A saved backtest: its groups, its threads, and one turn beside its trial.

import { address, compareUrl, listUrl, placeUrl, threadUrl } from "./address.js";
import { useGet } from "./api.js";
import { mount } from "./frame.js";
import { Pager } from "./table.js";
import { Tree } from "./tree.js";
import { Empty, Pill, Problem, html, inPage, useLayoutEffect } from "./ui.js";
import { START, count, duration, number } from "./wording.js";

const PAGE = 50;
const TONES = { broken: "failed", changed: "paused", blocked: "stalled", fixed: "running", same: "done", skipped: "pending" };
const COMPARED = { state: "their states and actions", actions: "routes, tool calls, questions and errors", check: "a check function" };
const STOPS = { max_tokens: "It stopped at its limit of tokens", interrupted: "It was interrupted" };

const Outcome = ({ outcome, children = outcome }) => html`<${Pill} status=${TONES[outcome]}>${children}<//>`;

const Link = ({ to, children, ...rest }) =>
  html`<a href=${address.with(to)} onClick=${inPage(() => address.set(to, { push: true }))} ...${rest}>${children}</a>`;

const cost = (before, after) =>
  `${number(before.tokens)} → ${count(after.tokens, "token")} · ${duration(before.seconds)} → ${duration(after.seconds)}`;

function Totals({ counts, compared, before, after, tokens_spent: spent, noise, stopped, not_run: left }) {
  const outcomes = Object.keys(TONES).filter((outcome) => counts[outcome]);
  return html`
    <section class="totals" aria-label="Totals">
      <div class="inline">${outcomes.map((outcome) => html`<${Outcome} outcome=${outcome}>${number(counts[outcome])} ${outcome}<//>`)}</div>
      <div class="shares" aria-hidden="true">${outcomes.map((outcome) => html`<span class=${TONES[outcome]} style=${{ flexGrow: counts[outcome] }} />`)}</div>
      <p class="muted">
        Judged by ${COMPARED[compared]}. ${cost(before, after)} · ${count(spent, "token")} really spent.
        ${noise !== null && ` The old code differs too in ${count(noise, "thread")}.`}
      </p>
      ${stopped && html`<p class="notice paused">${STOPS[stopped]}, with ${count(left, "thread")} not run.</p>`}
    </section>`;
}

function Groups({ groups }) {
  const row = ({ outcome, node, title, threads }, at) => {
    const isChosen = address.number("group") === at + 1;
    return html`
      <li><${Link} to=${{ group: isChosen ? "" : at + 1, offset: "" }} aria-current=${isChosen ? "true" : null}>
        <b>${count(threads, "thread")}</b><${Outcome} outcome=${outcome} /><span>${node && html`<span class="code muted">${node}</span> `}${title}</span>
      <//></li>`;
  };
  return groups.length > 0 && html`<section aria-label="Groups"><h2 class="label">By their first difference</h2><ul class="rows">${groups.map(row)}</ul></section>`;
}

function Threads() {
  const [group, offset, search] = [address.number("group") || "", address.number("offset"), address.get("search")];
  const { data, error, isStale } = useGet("backtest-threads", { group, search, offset });
  const row = ({ thread_id: id, outcome, turn, difference, reason }) => html`
    <li key=${id}><${Link} to=${{ thread: id, turn: "" }}>
      <b>${id}</b><${Outcome} outcome=${outcome} /><span class="muted">${difference ? `Turn ${turn}: ${difference.title}` : reason}</span>
    <//></li>`;
  return html`
    <section aria-label="Threads" aria-busy=${Boolean(isStale)}>
      <div class="filters">
        <h2 class="label">${group ? html`The threads of that group · <${Link} to=${{ group: "", offset: "" }}>Show all<//>` : "All threads"}</h2>
        <input type="search" aria-label="Search threads" placeholder="Search ids and outcomes" value=${search}
          onInput=${(event) => address.set({ search: event.target.value, offset: "" })} />
      </div>
      ${error && html`<${Problem} error=${error} />`}
      ${data?.threads.length > 0 && html`<ul class="rows">${data.threads.map(row)}</ul>`}
      ${data && html`<${Pager} name="offset" size=${PAGE} more=${offset + PAGE < data.total} labels=${["Previous", "Next"]}>${count(data.total, "thread")}<//>`}
    </section>`;
}

function Side({ title, side }) {
  if (!side) return html`<article class="card side"><h2>${title}</h2><p class="muted">This turn was not run.</p></article>`;
  return html`
    <article class="card side" aria-label=${title}>
      <header><h2>${title}</h2><a href=${placeUrl(side.end)}>Open</a></header>
      ${side.tasks.map(({ place, node, result }) => html`
        <div key="${place} ${result?.path}">
          <h3 class="label">${node === START ? "input" : node}${!result && html`<span class="muted"> wrote nothing</span>`}</h3>
          ${result && html`<${Tree} value=${result} place=${place} section="tasks" />`}
        </div>`)}
      ${side.more && html`<p class="muted">These are its first tasks. Open it for the rest.</p>`}
      ${side.error && html`
        <div><h3 class="label">${side.error.node}</h3><p class="problem">${side.error.type}: ${side.error.message}</p></div>`}
    </article>`;
}

function Pair({ id }) {
  const { data, error, isStale } = useGet("backtest-turn", { thread: id, turn: address.number("turn") || "" });
  if (error) return html`<${Empty} title="This cannot be shown"><p>${error.message}</p><//>`;
  if (!data) return null;
  const { thread, turn, old, new: next } = data;
  const { difference, reason } = turn ?? thread;
  return html`
    <header class="inline"><h1>${id}</h1><${Outcome} outcome=${thread.outcome} /></header>
    ${thread.turns.length > 1 && html`
      <nav class="inline" aria-label="Turns">
        ${thread.turns.map((each) => html`
          <${Link} class="button turn-of" to=${{ turn: each.turn }} aria-current=${each.turn === turn.turn ? "true" : null}>
            Turn ${each.turn}<${Outcome} outcome=${each.outcome} />
          <//>`)}
      </nav>`}
    ${difference && html`
      <div class="notice ${TONES[turn.outcome]}">
        <h3>${difference.node && `${difference.node}: `}${difference.title}</h3>${difference.detail && html`<pre>${difference.detail}</pre>`}
      </div>`}
    ${reason && html`<p class="notice">${reason}</p>`}
    ${old && html`
      <div class="sides old-new" aria-busy=${Boolean(isStale)}><${Side} title="Old" side=${old} /><${Side} title="New" side=${next} /></div>
      <div class="inline">
        ${next && html`<a class="button" href=${compareUrl(old.end, next.end, id)}>Compare the states</a>`}
        <a class="button" href=${threadUrl(id)}>Open the thread</a>
        ${next && html`<span class="muted">${cost(turn.before, turn.after)}</span>`}
      </div>`}`;
}

function Main() {
  const [id, { data, error, isStale }] = [address.get("thread"), useGet("backtest", {}, { isLive: true })];
  useLayoutEffect(() => void (id && scrollTo(0, 0)), [id]);
  if (error) return html`<main><${Empty} title="The backtest cannot be read"><p>${error.message}</p><//></main>`;
  if (isStale && !data) return null;
  if (!data) {
    return html`<main><${Empty} title="This database holds no backtest"><pre>forkpoint backtest --app agent:graph --save trial.db${"\n"}forkpoint ui --db trial.db</pre><//></main>`;
  }
  return html`
    <main id="main" class="page backtest" key=${JSON.stringify(data)}>
      ${id ? html`<${Pair} key=${id} id=${id} />` : html`<h1>Backtest</h1><${Totals} ...${data} /><${Groups} groups=${data.groups} /><${Threads} />`}
    </main>`;
}

const Crumbs = () => html`
  <a href=${listUrl()}>Threads</a>
  ${address.get("thread") ? html`<span><${Link} to=${{ thread: "", turn: "" }}>Backtest<//></span><b>${address.get("thread")}</b>` : html`<b>Backtest</b>`}`;

mount({ Main, Crumbs });
