import { address, ask, badge, el, ending, fate, link, number, reward, sameReward } from "./parts.js";

const ROLES = ["context", "masked", "trains"];
const SHADES = [-0.1, -0.5, -1.5, -3]; // logprobs at which a token gets a step darker

export async function group(place, query) {
  const start = Number(query.get("start") ?? 0);
  const told = await ask("group", { id: query.get("id"), start });
  const openings = told.episodes.map((episode) => episode.turns[0]);
  const shared = new Set(openings.map((turn) => JSON.stringify([turn.prompt, turn.context, turn.pictures]))).size === 1;
  const end = start + told.episodes.length;
  const steps = told.steps.length > 0 && `used in step ${told.steps.join(", ")}`;
  place.append(
    el("h1", {}, `Group ${told.id} `, fate(told), " ", el("span", { class: "quiet" }, steps)),
    el("p", {}, told.task_id && ["All versions of the task ", link("task", told.task_id)]),
    el("div", {}, shared && question(openings[0], told)),
    legend(),
    el(
      "div",
      { class: "replies" },
      told.episodes.map((each) => episode(each, told, shared)),
    ),
    el(
      "p",
      {},
      end - start < told.total && `Episodes ${start + 1} to ${end} of ${number(told.total)}. `,
      end < told.total && el("a", { href: address("group", { id: told.id, start: end }) }, "Next episodes"),
    ),
  );
}

function legend() {
  const shades = ["likely", "", "", "", "unlikely"].map((text, at) =>
    el("span", { class: `s${at}` }, text || "\u2003"),
  );
  const sample = (role, text) => el("span", { class: `${role} key` }, text);
  const roles = [sample("trains", "trains"), sample("masked", "does not train"), sample("context", "not the policy's")];
  return el("p", { class: "legend" }, "Tokens: ", shades, roles);
}

function episode(own, told, shared) {
  const before = !sameReward(own.raw_reward, own.reward) && el("span", { class: "quiet" }, `was ${reward(own.raw_reward)}`);
  return el(
    "article",
    { class: own.turns.some((turn) => turn.truncate_status) ? "card cut" : "card" },
    el("header", {}, el("b", {}, reward(own.reward)), before, el("span", { class: "quiet name" }, own.id)),
    own.turns.map((turn, at) =>
      el("section", { class: "turn" }, (at > 0 || !shared) && question(turn, told), answer(turn, own.turns.length > 1)),
    ),
  );
}

function question(turn, told) {
  const pictures = Object.entries(turn.pictures).map(([name, at]) =>
    el(
      "div",
      { class: "pictures" },
      told.pictures[at].map((src) => el("img", { src, alt: name, title: name })),
    ),
  );
  return [
    turn.prompt && el("div", { class: "text prompt" }, turn.prompt),
    pictures,
    folded("as the model saw it", turn.context),
  ];
}

function answer(turn, numbered) {
  const trained = turn.spans.some(([start, end]) => end > start);
  const use = ({ step, advantage }) =>
    badge(
      (step === null ? "used" : `step ${step}`) +
        (advantage === null ? "" : `: advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
      advantage > 0 ? "good" : "",
    );
  const call = ({ name, arguments: given, result }) =>
    el(
      "div",
      { class: "tool" },
      el("div", { class: "text" }, el("b", {}, plain(name)), `(${plain(given)})`),
      el("div", { class: "text" }, `→ ${plain(result)}`),
    );
  const inputs = Object.entries(turn.inputs).map(([name, layout]) => `${name}: ${layout}`);
  return [
    !turn.spelled && turn.response && el("div", { class: "text" }, turn.response),
    el(
      "div",
      { class: turn.spelled ? "text tokens" : "text tokens ids" },
      turn.pieces.map((piece, at) => token(turn, piece, at)),
    ),
    turn.tool_calls.map(call),
    el(
      "footer",
      {},
      numbered && badge(`turn ${turn.turn}`),
      ending(turn),
      turn.dropped_by
        ? badge(`dropped by ${turn.dropped_by}`, "warn")
        : !trained && turn.uses.length > 0 && badge("masked", "warn"),
      turn.uses.map(use),
      turn.policy_version !== null && badge(`version ${turn.policy_version}`),
    ),
    folded("inputs", inputs.join("\n")),
    folded("info", Object.keys(turn.info).length > 0 && JSON.stringify(turn.info, null, 1)),
  ];
}

function token(turn, piece, at) {
  const role = ROLES[turn.roles[at]];
  const logprob = role === "context" ? undefined : turn.logprobs?.[at];
  if (logprob === undefined) return el("span", { class: role }, piece);
  const title = `logprob ${logprob}, probability ${number(Math.exp(logprob))}`;
  return el("span", { class: `${role} s${SHADES.filter((edge) => logprob <= edge).length}`, title }, piece);
}

const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
const folded = (title, text) => text && el("details", {}, el("summary", {}, title), el("div", { class: "text" }, text));
