import { badge, el, fetchApi, formatNumber, quiet, textBlock } from "./components.js";

export async function servedPage(page) {
  const { waiting, episodes } = await fetchApi("served");
  page.append(
    el("h1", {}, `${formatNumber(waiting)} served episode(s) wait for a reward`),
    el(
      "p",
      {},
      episodes.length < waiting &&
        quiet(`These ${episodes.length} have waited longest. The view served_episodes has them all.`),
    ),
    el("div", { class: "responses" }, episodes.map(episodeCard)),
  );
}

function episodeCard({ id, status, task_id: task, group_name: group, created_at: createdAt, last_call: call }) {
  return el(
    "article",
    { class: "card" },
    el("header", {}, el("b", {}, id), badge(status), task && badge(`task ${task}`), group && badge(`group ${group}`)),
    call ? [textBlock(call.prompt, "prompt"), textBlock(call.response)] : quiet("It has made no call yet."),
    el("footer", {}, call && badge(`turn ${call.turn}`), quiet(`since ${createdAt}`)),
  );
}
