// The elements and helpers that the pages share. Only `el` and `svg` create elements, and they insert strings as text
// nodes, so a model's output is never parsed as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const currentRun = new URLSearchParams(location.search).get("run") ?? "";

// Requests go to the run in the page's address, unless `parameters` name another.
export async function request(route, parameters = {}, options = {}) {
  const query = new URLSearchParams(parameters);
  if (currentRun && !query.has("run")) query.set("run", currentRun);
  const response = await fetch(`api/${route}?${query}`, options).catch(() => {
    throw new Error("The viewer is not responding. Is `rollbook view` still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error ?? `The viewer refused the request (${response.status}).`);
}

export const fetchApi = async (...args) => (await request(...args)).json();

export const pageUrl = (page, parameters) => `#${page}?${new URLSearchParams(parameters)}`;
export const link = (page, id, parameters) => id && el("a", { href: pageUrl(page, { id, ...parameters }) }, id);
export const stepLink = (step) =>
  el("a", { href: pageUrl("groups", { min_step: step, max_step: step }) }, String(step));

// Records a page's new state in the address without drawing the page again, so that its controls keep the focus.
export function setAddress(page, hash) {
  if (hash !== location.hash) history.pushState("visited", "", hash);
  page.dataset.hash = location.hash;
}

// Puts an empty element in `parent`. Whatever is still loading into the previous one can no longer be seen.
export function replaceContent(parent) {
  const content = el("div");
  parent.replaceChildren(content);
  return content;
}

export const quiet = (...children) => el("span", { class: "quiet" }, children);
export const textBlock = (text, kind = "") => el("div", { class: `text ${kind}` }, text);
export const collapsible = (title, text) => text && el("details", {}, el("summary", {}, title), textBlock(text));
export const thinkingBlock = (...children) =>
  el("details", { class: "thinking" }, el("summary", {}, "thinking"), children);
export const answerBlock = ({ thinking, answer }) => [
  thinking && thinkingBlock(textBlock(thinking)),
  textBlock(answer),
];
export const referenceAnswer = (answer) => answer && el("div", { class: "text reference" }, quiet("Answer: "), answer);
export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
export const errorBox = (error) => el("p", { class: "error", role: "alert" }, error.message);
export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

// Shows six significant digits, or more if those would make a fraction look like a whole number.
export function formatNumber(value, digits = 6) {
  if (typeof value !== "number") return value ?? "–";
  const short = Number(value.toPrecision(digits));
  const rounded = Number.isInteger(short) ? Number(value.toPrecision(12)) : short;
  if (rounded && Math.abs(rounded) < 1e-3) return rounded.toExponential();
  return (Number.isInteger(value) ? value : rounded).toLocaleString("en", { maximumFractionDigits: 15 });
}

export function formatPercent(share) {
  const percent = Math.round(100 * share);
  return percent === 0 && share > 0 ? "<1%" : percent === 100 && share < 1 ? ">99%" : `${percent}%`;
}

export const formatReward = (value) => (value === null ? "no reward" : `reward ${formatNumber(value)}`);

// Rewards that differ only by rounding are equal, by the same rule as in rollbook/utils/rounding.py.
export function sameReward(first, second) {
  if (typeof first !== "number" || typeof second !== "number") return first === second;
  const size = (Math.abs(first) + Math.abs(second)) / 2;
  return Math.abs(first - second) <= Math.max(1e-12 * (1 + size), Math.min(2.5e-7 * size, 1e-3));
}

export function stateBadge(group) {
  const tone = { trained: "good", dropped: "warn" }[group.state];
  return badge(group.state.replace("_", " ") + (group.dropped_by ? ` by ${group.dropped_by}` : ""), tone);
}

export const dropExplanation = (dropped) =>
  dropped.drop_explanation && el("div", { class: "quiet why" }, dropped.drop_explanation);

export const failureCard = (failure) =>
  el(
    "section",
    { class: "card finding" },
    el("h2", {}, badge("FAILED", "bad"), ` ${formatNumber(failure.episodes)} episode(s), in the ${failure.stage}`),
    textBlock(failure.error),
    textBlock(failure.traceback),
  );

// Wraps each match of `text` in <mark>, also where it spans several tokens.
export function markMatches(block, text) {
  if (!text) return block;
  const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");
  const matches = [...block.textContent.matchAll(pattern)].map((match) => [match.index, match.index + match[0].length]);
  const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  let offset = 0;
  for (const node of nodes) {
    const parts = [];
    let done = 0;
    for (const [start, end] of matches.filter(([start, end]) => start < offset + node.length && end > offset)) {
      const from = Math.max(0, start - offset);
      parts.push(node.data.slice(done, from), el("mark", {}, node.data.slice(from, (done = end - offset))));
    }
    offset += node.length;
    if (parts.length) node.replaceWith(...parts, node.data.slice(done));
  }
  if (matches.length) block.closest(".thinking")?.setAttribute("open", "");
  return block;
}

export function finishBadge(record) {
  const cause = record.stop_reason ? `: ${record.stop_reason}` : "";
  if (record.truncate_status === "prompt_truncated") return badge(`PROMPT TOO LONG${cause}`, "bad");
  if (record.truncate_status) return badge(`TRUNCATED${cause}`, "bad");
  return badge(record.finish_reason + cause, record.finish_reason === "stop" ? "" : "bad");
}

export function table(columns, rows) {
  const head = el(
    "tr",
    {},
    columns.map((name) => el("th", {}, name)),
  );
  return el("div", { class: "scroll" }, el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map(row))));
}

export const row = (cells) =>
  el(
    "tr",
    {},
    cells.map((cell) => el("td", {}, cell)),
  );

// Renders a query's rows as a table, in which group ids, task ids and steps are links.
export function queryTable(columns, rows) {
  const cell = (value, index) => {
    const page = { group_id: "group", task_id: "task" }[columns[index]];
    if (value === null) return el("span", { class: "quiet" }, "NULL");
    if (typeof value === "string")
      return (typeof page === "string" && link(page, value)) || el("div", { class: "text" }, value);
    return columns[index] === "step" && Number.isInteger(value) && value > 0 ? stepLink(value) : String(value);
  };
  return table(
    columns,
    rows.map((values) => values.map(cell)),
  );
}

// Loads a list of groups from the server, following its cursor until 10 more groups are shown or the list ends.
export async function pagedList(page, route, parameters, addGroup) {
  const note = el("p", { class: "quiet" });
  page.append(note);
  let total = 0;
  async function load(before) {
    const target = total + 10;
    try {
      do {
        note.textContent = before ? `Searching the ${formatNumber(before - 1)} older groups…` : "Searching…";
        const result = await fetchApi(route, { ...parameters, before });
        result.groups.forEach((group) => addGroup(group));
        total += result.groups.length;
        before = result.before;
      } while (before && total < target && page.isConnected);
    } catch (error) {
      return note.replaceChildren(errorBox(error));
    }
    const more = el("button", { click: () => load(before) }, "Older groups");
    note.replaceChildren(before ? more : total ? `${formatNumber(total)} group(s) in all.` : "No group matches.");
  }
  await load(0);
}
