// What the pages share. Elements are made only by `el` and `svg`, whose strings become text nodes, never markup.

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

export async function ask(route, parameters = {}, options = {}) {
  const response = await fetch(`api/${route}?${new URLSearchParams(parameters)}`, options).catch(() => {
    throw new Error("The viewer does not answer. Is `rollbook view` still running?");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? `The viewer refused the request (${response.status}).`);
  return answer;
}

export const address = (page, parameters) => `#${page}?${new URLSearchParams(parameters)}`;
export const link = (page, id) => id && el("a", { href: address(page, { id }) }, id);
export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
export const problem = (error) => el("p", { class: "error", role: "alert" }, error.message);
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export function number(value, digits = 3) {
  if (typeof value !== "number") return value ?? "–";
  if (Number.isInteger(value) || Math.abs(value) >= 10 ** digits) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(digits)));
}

export const reward = (value) => (value === null ? "not judged" : `reward ${number(value)}`);

// The rule of rollbook/rounding.py: rewards that differ only by rounding are equal.
export function sameReward(first, second) {
  if (typeof first !== "number" || typeof second !== "number") return first === second;
  const size = (Math.abs(first) + Math.abs(second)) / 2;
  return Math.abs(first - second) <= Math.max(1e-12 * (1 + size), Math.min(2.5e-7 * size, 1e-3));
}

export function fate(group) {
  const tone = { trained: "good", dropped: "warn" }[group.state];
  return badge(group.state.replace("_", " ") + (group.dropped_by ? ` by ${group.dropped_by}` : ""), tone);
}

export function ending(record) {
  const cause = record.stop_reason ? `: ${record.stop_reason}` : "";
  if (record.truncate_status === "prompt_truncated") return badge(`PROMPT TOO LONG${cause}`, "bad");
  if (record.truncate_status) return badge(`CUT OFF${cause}`, "bad");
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

// Rows of a query, with links from the ids of groups and tasks.
export function results(columns, rows) {
  const cell = (value, at) => {
    const page = { group_id: "group", task_id: "task" }[columns[at]];
    if (value === null) return el("span", { class: "quiet" }, "NULL");
    if (typeof value === "string")
      return (typeof page === "string" && link(page, value)) || el("div", { class: "text" }, value);
    return Number.isInteger(value) ? String(value) : String(number(value, 6));
  };
  return table(
    columns,
    rows.map((values) => values.map(cell)),
  );
}

// A list that the server hands over in parts. It asks on by itself until a part has enough in it.
export async function paged(place, route, parameters, add) {
  const note = el("p", { class: "quiet" });
  place.append(note);
  let total = 0;
  async function load(before) {
    const wanted = total + 20;
    try {
      do {
        note.textContent = before ? `Searching the ${number(before - 1)} older groups…` : "Searching…";
        const part = await ask(route, { ...parameters, before });
        part.groups.forEach(add);
        [total, before] = [total + part.groups.length, part.before];
      } while (before && total < wanted && place.isConnected);
    } catch (error) {
      return note.replaceChildren(problem(error));
    }
    const more = el("button", { click: () => load(before) }, "Older groups");
    note.replaceChildren(before ? more : total ? `${number(total)} group(s) in all.` : "No group matches.");
  }
  await load(0);
}
