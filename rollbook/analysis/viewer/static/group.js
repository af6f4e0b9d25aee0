import {
  badge, el, fetchApi, finishBadge, formatNumber, formatReward, link, pageUrl, sameReward, stateBadge,
} from "./components.js";

const ROLES = ["context", "masked", "trained"]; // in the order of group_detail.py
const SHADES = [-0.1, -0.5, -1.5, -3]; // A token gets one shade darker at each of these logprobs.

export async function groupPage(page, query) {
  const start = Number(query.get("start") ?? 0);
  const group = await fetchApi("group", { id: query.get("id"), start });
  const firstTurns = group.episodes.map((episode) => episode.turns[0]);
  const prompts = firstTurns.map((turn) => JSON.stringify([turn.prompt, turn.context, turn.images]));
  const samePrompt = new Set(prompts).size === 1;
  const end = start + group.episodes.length;
  const steps = group.steps.length > 0 && `used in step ${group.steps.join(", ")}`;
  page.append(
    el("h1", {}, `Group ${group.id} `, stateBadge(group), " ", el("span", { class: "quiet" }, steps)),
    el("p", {}, group.task_id && ["All versions of the task ", link("task", group.task_id)]),
    el("div", {}, samePrompt && promptBlock(firstTurns[0], group)),
    legend(),
    el(
      "div",
      { class: "responses" },
      group.episodes.map((episode) => episodeCard(episode, group, samePrompt)),
    ),
    el(
      "p",
      {},
      end - start < group.total && `Episodes ${start + 1} to ${end} of ${formatNumber(group.total)}. `,
      end < group.total && el("a", { href: pageUrl("group", { id: group.id, start: end }) }, "Next episodes"),
    ),
  );
}

function legend() {
  const shades = ["likely", "", "", "", "unlikely"].map((text, index) =>
    el("span", { class: `s${index}` }, text || "\u2003"),
  );
  const sample = (role, text) => el("span", { class: `${role} key` }, text);
  const roles = [sample("trained", "trained"), sample("masked", "masked"), sample("context", "not generated")];
  return el("p", { class: "legend" }, "Tokens: ", shades, roles);
}

function episodeCard(episode, group, samePrompt) {
  const wasRescored = !sameReward(episode.raw_reward, episode.reward);
  const rawReward = wasRescored && el("span", { class: "quiet" }, `was ${formatReward(episode.raw_reward)}`);
  const name = el("span", { class: "quiet name" }, episode.id);
  const turnSection = (turn, index) => {
    const prompt = (index > 0 || !samePrompt) && promptBlock(turn, group);
    return el("section", { class: "turn" }, prompt, responseBlock(turn, episode.turns.length > 1));
  };
  return el(
    "article",
    { class: episode.turns.some((turn) => turn.truncate_status) ? "card truncated" : "card" },
    el("header", {}, el("b", {}, formatReward(episode.reward)), rawReward, name),
    episode.turns.map(turnSection),
  );
}

function promptBlock(turn, group) {
  const images = Object.entries(turn.images).map(([name, index]) =>
    el(
      "div",
      { class: "images" },
      group.images[index].map((src) => el("img", { src, alt: name, title: name })),
    ),
  );
  return [
    turn.prompt && el("div", { class: "text prompt" }, turn.prompt),
    images,
    collapsible("the context as the model saw it", turn.context),
  ];
}

function responseBlock(turn, numbered) {
  const trained = turn.spans.some(([start, end]) => end > start);
  const useBadge = ({ step, advantage }) =>
    badge(
      (step === null ? "used" : `step ${step}`) +
        (advantage === null ? "" : `: advantage ${advantage > 0 ? "+" : ""}${formatNumber(advantage)}`),
      advantage > 0 ? "good" : "",
    );
  const toolCall = ({ name, arguments: args, result }) =>
    el(
      "div",
      { class: "tool" },
      el("div", { class: "text" }, el("b", {}, asText(name)), `(${asText(args)})`),
      el("div", { class: "text" }, `→ ${asText(result)}`),
    );
  const inputs = Object.entries(turn.inputs).map(([name, shape]) => `${name}: ${shape}`);
  return [
    !turn.decoded && turn.response && el("div", { class: "text" }, turn.response),
    el(
      "div",
      { class: turn.decoded ? "text tokens" : "text tokens ids" },
      turn.pieces.map((piece, index) => tokenSpan(turn, piece, index)),
    ),
    turn.tool_calls.map(toolCall),
    el(
      "footer",
      {},
      numbered && badge(`turn ${turn.turn}`),
      finishBadge(turn),
      turn.dropped_by
        ? badge(`dropped by ${turn.dropped_by}`, "warn")
        : !trained && turn.uses.length > 0 && badge("masked", "warn"),
      turn.uses.map(useBadge),
      turn.policy_version !== null && badge(`version ${turn.policy_version}`),
    ),
    collapsible("inputs", inputs.join("\n")),
    collapsible("info", Object.keys(turn.info).length > 0 && JSON.stringify(turn.info, null, 1)),
  ];
}

function tokenSpan(turn, piece, index) {
  const role = ROLES[turn.roles[index]];
  const logprob = role === "context" ? undefined : turn.logprobs?.[index];
  if (logprob === undefined) return el("span", { class: role }, piece);
  const title = `logprob ${logprob}, probability ${formatNumber(Math.exp(logprob))}`;
  return el("span", { class: `${role} s${SHADES.filter((edge) => logprob <= edge).length}`, title }, piece);
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
const collapsible = (title, text) =>
  text && el("details", {}, el("summary", {}, title), el("div", { class: "text" }, text));
