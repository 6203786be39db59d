// Small pieces of the page. Strings only ever become text nodes, so no prompt or answer is read as markup.

import { jobAddress } from "./address.js";

const TONES = {
  going: ["validating", "in_progress", "finalizing", "cancelling", "starting"],
  good: ["completed", "ready"],
  bad: ["failed", "expired", "lost", "short"],
};

/** An element from "tag.class.class". Children that are false or missing are left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.className = classes.join(" ");
  node.append(...children.flat(Infinity).filter((child) => child));
  return node;
}

export const link = (href, words) => Object.assign(el("a", words), { href });
export const jobLink = (id) => Object.assign(el("a.id", id), { href: jobAddress(id) });
export const card = (title, ...children) => el("section.card", el("h2", title), ...children);
export const tile = (name, value, note) => el("div.card", el("span.soft", name), el("strong", value), el("small", note));
export const text = (words) => el("div.text", words);

/** A value that is only true at this moment. It is hidden while the server does not answer. */
export const live = (words) => el("span.live", words);

/** A click runs that one of the actions in actions.js, with `data`. */
export function button(label, action, data, kind = "") {
  const node = el(`button${kind}`, label);
  Object.assign(node.dataset, { action, ...data });
  return node;
}

/** On a narrow screen, a row's cells stand below each other, and each shows its `data-head`. */
export function table(heads, rows) {
  const cell = (content, at) => {
    const node = el("td", content);
    node.dataset.head = heads[at];
    return node;
  };
  const body = rows.map((cells) => el("tr", cells.map(cell)));
  return el("table", el("thead", el("tr", heads.map((head) => el("th", head)))), el("tbody", body));
}

const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "";
export const badge = (state, tone = toneOf(state)) => el(`span.state.${tone}`, state.replaceAll("_", " "));

/** `shares` has a count for each tone. */
export function bar(total, shares) {
  const parts = Object.entries(shares).map(([tone, part]) => {
    const node = el(`span.${tone}`);
    node.style.width = `${(100 * part) / Math.max(1, total)}%`;
    return node;
  });
  return el("div.bar", parts);
}

/** Draws the API's spans of throughput, with `peak` at the top. */
export function chart(spans, peak) {
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
    return node;
  };
  const [start, end] = [spans[0].start, spans.at(-1).end];
  const at = (time, value) => `${(100 * (time - start)) / (end - start)},${100 - (96 * value) / peak}`;
  const edge = spans.map((span) => `${at(span.start, span.tokens_per_second)} ${at(span.end, span.tokens_per_second)}`).join(" ");
  const svg = shape("svg", { class: "chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  svg.setAttribute("aria-label", `Up to ${rate(peak)} tokens a second`);
  svg.append(shape("polygon", { class: "area", points: `0,100 ${edge} 100,100` }));
  svg.append(shape("polyline", { class: "edge", points: edge }));
  return [svg, el("div.row.soft", moment(start), el("span.last", moment(end)))];
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rate = (number) => (number < 10 ? number.toFixed(1) : count(number));
export const percent = (share) => `${Math.floor(100 * share)}%`;

const MOMENT = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short" };
export const moment = (time) => new Date(1000 * time).toLocaleString([], MOMENT);

export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}
