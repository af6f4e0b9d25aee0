import {
  badge,
  collapsible,
  dropExplanation,
  el,
  failureCard,
  fetchApi,
  finishBadge,
  formatNumber,
  formatReward,
  link,
  markMatches,
  pageUrl,
  quiet,
  referenceAnswer,
  sameReward,
  stateBadge,
  stepLink,
  textBlock,
  thinkingBlock,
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
  const steps = group.steps.map((step, index) => [index ? ", " : "used in step ", stepLink(step)]);
  page.append(
    el("h1", {}, `Group ${group.id} `, stateBadge(group), " ", quiet(steps)),
    el("div", {}, dropExplanation(group)),
    el("p", {}, group.task_id && ["All versions of the task ", link("task", group.task_id)]),
    el("div", {}, samePrompt && promptBlock(firstTurns[0], group), referenceAnswer(group.answer)),
    el("div", {}, group.failures.map(failureCard), group.total > 0 && legend(page)),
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
  for (const block of page.querySelectorAll(".text")) markMatches(block, query.get("text"));
}

function legend(page) {
  const ranges = [0, ...SHADES].map((edge, index) =>
    index < SHADES.length ? `${edge} to ${SHADES[index]}` : `≤ ${edge}`,
  );
  const shades = ranges.map((text, index) => el("span", { class: `s${index}` }, text));
  const sample = (role, text) => el("span", { class: `${role} key` }, text);
  const roles = [sample("trained", "trained"), sample("masked", "masked"), sample("context", "not generated")];
  const readout = el("output");
  let rank = 0;
  function jump() {
    const tokens = [...page.querySelectorAll("[data-logprob]")].sort((a, b) => a.dataset.logprob - b.dataset.logprob);
    const token = tokens[rank++ % tokens.length];
    if (!token) return readout.replaceChildren("No logprobs were stored.");
    page.querySelector(".target")?.classList.remove("target");
    token.classList.add("target");
    token.closest("details")?.setAttribute("open", "");
    token.scrollIntoView({ block: "center" });
    readout.replaceChildren(`${JSON.stringify(token.textContent)}: ${token.title}`);
    button.textContent = "Next least likely";
  }
  const button = el("button", { click: jump }, "Least likely token");
  return el("p", { class: "legend" }, "Logprob: ", shades, roles, button, readout);
}

function episodeCard(episode, group, samePrompt) {
  const wasRescored = !sameReward(episode.raw_reward, episode.reward);
  const rawReward = wasRescored && el("span", { class: "quiet" }, `was ${formatReward(episode.raw_reward)}`);
  const name = el("span", { class: "quiet name" }, episode.id);
  const why = (turn) => turn.dropped_by !== group.dropped_by && dropExplanation(turn);
  const turnSection = (turn, index) => {
    const prompt = (index > 0 || !samePrompt) && promptBlock(turn, group);
    return el("section", { class: "turn" }, prompt, responseBlock(turn, episode.turns.length > 1), why(turn));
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
  const toolCall = ({ name, arguments: args, result, error, seconds }) =>
    el(
      "div",
      { class: "tool" },
      name ? textBlock([el("b", {}, asText(name)), `(${asText(args)})`]) : badge("MALFORMED CALL", "bad"),
      textBlock(`→ ${asText(result)}`),
      name && error && badge("FAILED", "bad"),
      seconds > 0 && quiet(` ${formatNumber(seconds, 3)} s`),
    );
  const tokens = turn.pieces.map((piece, index) => tokenSpan(turn, piece, index));
  const thinking = turn.decoded ? textBlock(tokens.slice(0, turn.thinking_tokens), "tokens") : textBlock(turn.thinking);
  const inputs = Object.entries(turn.inputs).map(([name, shape]) => `${name}: ${shape}`);
  return [
    turn.thinking && thinkingBlock(thinking),
    !turn.decoded && turn.response && textBlock(turn.response.slice(turn.thinking.length)),
    textBlock(tokens.slice(turn.thinking_tokens), turn.decoded ? "tokens" : "tokens ids"),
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
  const title = `logprob ${logprob}, probability ${formatNumber(Math.exp(logprob), 3)}`;
  const shade = SHADES.filter((edge) => logprob <= edge).length;
  return el("span", { class: `${role} s${shade}`, title, "data-logprob": logprob }, piece);
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
