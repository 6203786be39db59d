// Asks for the key, polls the API, and shows the view that the address names.

import { ACTIONS } from "./actions.js";
import { jobAddress, listAddress, readAddress, takeKeyFromAddress } from "./address.js";
import { loadJob } from "./job.js";
import { loadOverview } from "./overview.js";
import { el, moment } from "./parts.js";
import { Reader, forgetKey, saveKey, savedKey } from "./server.js";

const POLL_MS = 2000;
const NO_ANSWER = "The server does not answer. Trying again.";

const $ = (id) => document.getElementById(id);
let visit; // What belongs to the current address. A reply to an earlier visit is dropped.
let lastList = "#"; // A job's link to the list keeps the filter.
let timer;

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

function showNotices(notices) {
  const distinct = new Set([visit.actionNotice, ...notices].filter(Boolean));
  update($("notices"), el("div", [...distinct].map((words) => el("p.notice", words))));
}

/** Says why the view is out of date, and since when. Rates and times left are hidden meanwhile. */
function showAsStale(reason) {
  $("view").classList.add("stale");
  showNotices([visit.loadedAt ? `${reason} What you see is from ${moment(visit.loadedAt)}.` : reason]);
}

async function refresh() {
  clearTimeout(timer);
  const [own, turn] = [visit, ++visit.turn];
  const isCurrent = () => own === visit && turn === own.turn;
  try {
    const { job, list } = own.address;
    const { view, notices = [], team } = await (job ? loadJob(own.reader, job, lastList) : loadOverview(own.reader, list));
    if (!isCurrent()) return;
    own.loadedAt = Date.now() / 1000;
    if (team) $("team").textContent = `Team ${team}`;
    $("view").classList.remove("stale");
    update($("view"), el("main", view));
    showNotices(notices);
  } catch (error) {
    if (!isCurrent()) return;
    if (error.status === 401) return askForKey();
    if (error.status === 400 || error.status === 404) {
      own.loadedAt = null;
      $("view").replaceChildren();
    }
    showAsStale(error.status ? error.message : NO_ANSWER);
  }
  timer = setTimeout(() => document.hidden || refresh(), POLL_MS);
}

function askForKey() {
  $("refusal").textContent = savedKey() ? "The server does not know that key." : "";
  forgetKey();
  ["view", "notices", "team"].forEach((id) => $(id).replaceChildren());
  [$("login").hidden, $("leave").hidden] = [false, true];
  $("key").focus();
}

/** Takes the last view away at once, so that nobody mistakes it for the one that the address names. */
function openAddress() {
  const key = takeKeyFromAddress();
  if (key) saveKey(key);
  const own = { address: readAddress(), turn: 0, reader: new Reader(() => own === visit && showAsStale(NO_ANSWER)) };
  visit = own;
  if (own.address.list) lastList = listAddress(own.address.list);
  [$("login").hidden, $("leave").hidden] = [true, !savedKey()];
  $("notices").replaceChildren();
  $("view").replaceChildren(el("p.soft", "Loading…"));
  scrollTo(0, 0);
  refresh();
}

async function act(button) {
  const own = visit;
  button.disabled = true;
  let outcome;
  try {
    outcome = await ACTIONS[button.dataset.action](button.dataset);
  } catch (error) {
    outcome = { notice: error.status ? error.message : "The server did not answer, so that may not have been done." };
  }
  button.disabled = false;
  if (own !== visit) return;
  own.actionNotice = outcome?.notice;
  if (outcome?.job) location.hash = jobAddress(outcome.job);
  else refresh();
}

function applyFilter(form) {
  const address = listAddress(Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()])));
  if (address === (location.hash || "#")) openAddress();
  else location.hash = address;
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  saveKey($("key").value.trim().replace(/[^!-~]/g, "?")); // A header can hold no others.
  $("key").value = "";
  openAddress();
});
$("leave").addEventListener("click", () => {
  forgetKey();
  openAddress();
});
$("view").addEventListener("click", ({ target }) => target.dataset.action && act(target));
$("view").addEventListener("submit", (event) => {
  event.preventDefault();
  applyFilter(event.target);
});
addEventListener("hashchange", openAddress);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
history.scrollRestoration = "manual";
openAddress();
