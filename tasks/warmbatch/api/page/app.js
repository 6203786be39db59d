// Asks for the key, polls the API, and shows the view that the address names.

import { el } from "./parts.js";
import { isFinal, jobView, overview } from "./views.js";

const POLL_MS = 2000;
const SLOW_MS = 15000; // For what is dear to read.
const SAMPLE_ROWS = 20;

const $ = (id) => document.getElementById(id);
const remembered = new Map();
let timer, turn = 0, complaint = "";

async function call(path, method = "GET") {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(`v1/${path}`, { method, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const body = await reply.json().catch(() => ({}));
  if (!reply.ok) throw Object.assign(new Error(body.error?.message ?? reply.statusText), { status: reply.status });
  return body;
}

async function recall(path, isStillGood) {
  const known = remembered.get(path);
  if (!known || !isStillGood(known.value, Date.now() - known.at)) {
    remembered.set(path, { value: await call(path), at: Date.now() });
  }
  return remembered.get(path).value;
}

function place() {
  const [, kind, id] = location.hash.match(/^#(job|after)\/([0-9a-f]+)$/) ?? [];
  return { [kind]: id };
}

async function load(notices) {
  const optional = (promise) => promise.catch((error) => void notices.add(error.message));
  const { job: id, after } = place();
  if (id) {
    const job = await call(`batches/${id}/statistics`);
    // An ended job's is read once more, under another name.
    const isGood = (sample, age) => isFinal(job) || sample.length >= SAMPLE_ROWS || (sample.length > 0 && age < SLOW_MS);
    const sampled = recall(`batches/${id}/sample?limit=${SAMPLE_ROWS}#${isFinal(job)}`, isGood);
    const [points, sample] = await Promise.all([call(`batches/${id}/timeline`), sampled]);
    return jobView({ job, points, sample });
  }
  const slowly = (path) => optional(recall(path, (_, age) => age < SLOW_MS));
  const asked = [call(after ? `jobs?after=${after}` : "jobs"), optional(call("fleet")), slowly("datasets"), slowly("team")];
  const [jobs, fleet, datasets, account] = await Promise.all(asked);
  if (fleet) $("team").textContent = `Team ${fleet.team}`;
  if (fleet && !fleet.has_controller) notices.add("No controller is running, so no job moves. Start `warmbatch controller`.");
  return overview({ jobs, fleet, datasets, account }, !after);
}

/** Replaces only what has changed, so that a selection, a scroll position or a click survives a refresh. */
function update(old, fresh) {
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  before.slice(after.length).forEach((node) => node.remove());
  after.forEach((node, at) => {
    if (!before[at]) old.append(node);
    else if (node.childNodes.length && before[at].cloneNode().isEqualNode(node.cloneNode())) update(before[at], node);
    else if (!before[at].isEqualNode(node)) before[at].replaceWith(node);
  });
}

async function refresh() {
  clearTimeout(timer);
  const [own, notices] = [++turn, new Set([complaint])];
  let view;
  try {
    view = await load(notices);
  } catch (error) {
    if (own === turn && error.status === 401) return askForKey();
    notices.add(error.status ? error.message : "The server does not answer. Trying again.");
    if (error.status === 404) view = [];
  }
  if (own !== turn) return;
  if (view) update($("view"), el("main", view));
  update($("notices"), el("div", [...notices].filter(Boolean).map((words) => el("p.notice", words))));
  $("leave").hidden = !sessionStorage.getItem("key");
  timer = setTimeout(() => document.hidden || refresh(), POLL_MS);
}

function askForKey() {
  $("refusal").textContent = sessionStorage.getItem("key") ? "The server does not know that key." : "";
  sessionStorage.removeItem("key");
  ["view", "notices", "team"].forEach((id) => $(id).replaceChildren());
  [$("login").hidden, $("leave").hidden] = [false, true];
  $("key").focus();
}

/** A link may bring the key. Browsers send a fragment to no server, and it is taken out of the address at once. */
function takeKeyFromAddress() {
  const [, key] = location.hash.match(/^#key=([!-~]+)$/) ?? [];
  if (!key) return;
  sessionStorage.setItem("key", key);
  history.replaceState(null, "", location.pathname);
  $("login").hidden = true;
}

function startAfresh() {
  takeKeyFromAddress();
  remembered.clear();
  complaint = "";
  return refresh();
}

async function act(button) {
  const { action } = button.dataset;
  if (action === "cancel" && !confirm("Cancel this job? Its finished rows are kept.")) return;
  clearTimeout(timer);
  turn++;
  button.disabled = true;
  try {
    const batch = await call(`batches/${place().job}/${action}`, "POST");
    location.hash = `job/${batch.id.replace("batch_", "")}`;
    complaint = "";
  } catch (error) {
    complaint = error.message;
  }
  await refresh();
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^!-~]/g, "?")); // A header can hold no others.
  [$("key").value, $("login").hidden] = ["", true];
  startAfresh();
});
$("leave").addEventListener("click", () => {
  sessionStorage.removeItem("key");
  startAfresh();
});
$("view").addEventListener("click", ({ target }) => target.dataset.action && act(target));
addEventListener("hashchange", startAfresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
startAfresh();
