import { doctor, sql } from "./asking.js";
import { group } from "./group.js";
import { groups, task } from "./lists.js";
import { overview } from "./overview.js";
import { el, problem } from "./parts.js";

const PAGES = new Map(Object.entries({ overview, groups, group, task, doctor, sql }));

// Each page gets an element of its own, and stops polling once that has left the document.
async function route() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const current = PAGES.has(name) ? name : "overview";
  const place = el("div", { id: current });
  document.querySelector("main").replaceChildren(place);
  for (const tab of document.querySelectorAll("nav a")) tab.classList.toggle("current", tab.hash === `#${current}`);
  try {
    await PAGES.get(current)(place, new URLSearchParams(query));
  } catch (error) {
    place.append(problem(error));
  }
}

addEventListener("hashchange", route);
route();
