// Small pieces of the page. Strings only ever become text nodes, so no prompt or answer is read as markup.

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
  node.append(...children.flat(2).filter((child) => child));
  return node;
}

export const link = (hash, text) => Object.assign(el("a.id", text), { href: `#${hash}` });
export const card = (title, ...children) => el("section.card", el("h2", title), ...children);
export const tile = (name, value, note) => el("div.card", el("span.soft", name), el("strong", value), el("small", note));
export const text = (words) => el("div.text", words);

/** app.js acts on its `data-action`. */
export function button(label, action, kind = "") {
  const node = el(`button${kind}`, label);
  node.dataset.action = action;
  return node;
}

export function table(heads, rows) {
  const body = rows.map((cells) => el("tr", cells.map((cell) => el("td", cell))));
  return el("table", el("thead", el("tr", heads.map((head) => el("th", head)))), el("tbody", body));
}

export function badge(state) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state)) ?? "";
  return el(`span.state.${tone}`, state.replaceAll("_", " "));
}

/** `shares` has a count for each tone. */
export function bar(total, shares) {
  const parts = Object.entries(shares).map(([tone, part]) => {
    const node = el(`span.${tone}`);
    node.style.width = `${(100 * part) / Math.max(1, total)}%`;
    return node;
  });
  return el("div.bar", parts);
}

/** Each span is [from, to, value]. */
export function chart(spans) {
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
    return node;
  };
  const [start, end, peak] = [spans[0][0], spans.at(-1)[1], Math.max(...spans.map((span) => span[2]), 1e-9)];
  const at = (time, value) => `${(100 * (time - start)) / (end - start)},${100 - (96 * value) / peak}`;
  const edge = spans.map(([from, to, value]) => `${at(from, value)} ${at(to, value)}`).join(" ");
  const svg = shape("svg", { class: "chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  svg.setAttribute("aria-label", `Up to ${rate(peak)} tokens a second`);
  svg.append(shape("polygon", { class: "area", points: `0,100 ${edge} 100,100` }));
  svg.append(shape("polyline", { class: "edge", points: edge }));
  return [svg, el("div.row.soft", moment(start), el("span.last", moment(end)))];
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const rate = (number) => (number < 10 ? number.toFixed(1) : count(number));
export const percent = (share) => `${Math.floor(100 * share)}%`;
export const moment = (time) =>
  new Date(1000 * time).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}
