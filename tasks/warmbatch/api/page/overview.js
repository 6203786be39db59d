// The first view: the team's jobs with their filter, the fleet, and the datasets.

import { listAddress, listQuery } from "./address.js";
import { recipeList, scheduleTable } from "./datasets.js";
import { badge, card, count, el, jobLink, link, live, moment, rate, table, text, tile } from "./parts.js";
import { isFinal, isPaused, isRunning, labelLinks, progress, stateBadge, timeLeft } from "./status.js";

const SLOW_MS = 15000; // For what is costly to read.
const PAGE_JOBS = 20;
const MAX_SEARCHED = 5000; // Beyond so many jobs, the user has to ask for older ones.
const KEPT_MS_PER_JOB = 20; // The more jobs a search had to read, the later it is repeated.
const STATES = ["validating", "in_progress", "paused", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"];

const isFiltered = (list) => Boolean(list.state || list.label || list.model);

export async function loadOverview(reader, list) {
  const notices = [];
  const optional = (promise) => promise.catch((error) => void notices.push(error.message));
  const slowly = (path) => optional(reader.recall(path, () => reader.get(path), (_, age) => age < SLOW_MS));
  const asked = [loadJobs(reader, list), optional(reader.get("fleet")), slowly("datasets"), slowly("team")];
  const [jobs, fleet, datasets, account] = await Promise.all(asked);
  if (fleet && !fleet.has_controller) notices.push("No controller is running, so no job moves. Start `warmbatch controller`.");
  return { view: overview({ list, jobs, fleet, datasets, account }), notices, team: fleet?.team };
}

/** Until a long search is repeated, only the unfinished jobs that it found are read again. */
async function loadJobs(reader, list) {
  let isFresh = false;
  const read = () => {
    isFresh = true;
    return search(reader, list);
  };
  const jobs = await reader.recall("jobs", read, (found, age) => isFiltered(list) && age < found.searched * KEPT_MS_PER_JOB);
  if (isFresh) return jobs;
  const unlessDeleted = (error) => (error.status === 404 ? null : Promise.reject(error));
  const latest = (job) => (isFinal(job) ? job : reader.get(`batches/${job.job}/statistics`).catch(unlessDeleted));
  jobs.data = (await Promise.all(jobs.data.map(latest))).filter(Boolean);
  return jobs;
}

/** The server searches a few hundred jobs for each request, so it is asked until the page is full. */
async function search(reader, list) {
  let found = { data: [], has_more: true, last_id: list.after, searched: 0 };
  while (found.has_more && found.data.length < PAGE_JOBS && found.searched < MAX_SEARCHED) {
    const more = await reader.get(`jobs?limit=${PAGE_JOBS - found.data.length}&${listQuery({ ...list, after: found.last_id })}`);
    found = { ...more, data: [...found.data, ...more.data], searched: found.searched + more.searched };
  }
  return found;
}

function overview({ list, jobs, fleet, datasets, account }) {
  const running = jobs.data.filter(isRunning);
  const tokensPerSecond = running.reduce((total, job) => total + job.per_second.tokens, 0);
  const inState = (state) => fleet.workers.filter((worker) => worker.state === state).length;
  return [
    el(
      "div.tiles",
      account && tile("Rows queued", count(account.queued_rows), `of ${count(account.max_queued_rows)} allowed`),
      tile("Tokens a second", live(count(tokensPerSecond)), `${running.length} running below`),
      fleet && tile("Workers ready", count(inState("ready")), `${inState("starting")} starting`),
      account && tile("Tokens used", count(account.usage.input_tokens + account.usage.output_tokens), "by jobs that have ended"),
    ),
    card("Jobs", filterForm(list), jobs.data.length ? jobTable(jobs.data) : noJobs(list, jobs, fleet), pageLinks(list, jobs)),
    fleet && el("div.pair", card("Workers", workerTable(fleet)), card("Backlog", backlogTable(fleet))),
    fleet?.team === "default" && datasets && [card("Schedules", scheduleTable(datasets.schedules)), card("Recipes", recipeList(datasets.recipes))],
  ];
}

function filterForm(list) {
  const input = (name, placeholder) => Object.assign(el("input"), { name, placeholder, type: "search", defaultValue: list[name] });
  const option = (state) => new Option(state.replace("_", " ") || "any", state, state === list.state, state === list.state);
  const field = (title, control) => el("label", el("small", title), Object.assign(control, { ariaLabel: title }));
  return el(
    "form.filter",
    field("Label or id", input("label", "name=value, a part of one, or batch_ID")),
    field("Model", input("model", "any")),
    field("State", Object.assign(el("select", ["", ...STATES].map(option)), { name: "state" })),
    el("button", "Filter"),
    isFiltered(list) && link("#", "Clear"),
  );
}

function jobTable(jobs) {
  const cells = (job) => [
    [jobLink(job.job), job.retry_of && el("small", "a retry of ", jobLink(job.retry_of)), labelLinks(job)],
    [stateBadge(job), job.waiting_for && !isPaused(job) && el("small", `waits for ${job.waiting_for}`)],
    text(job.model.name),
    progress(job),
    job.per_second.rows > 0 && (isFinal(job) ? rowRate(job) : isRunning(job) && live(rowRate(job))),
    timeLeft(job) && live(timeLeft(job)),
    moment(job.created_at),
  ];
  return el("div.jobs", table(["Job", "State", "Model", "Rows", "Rate", "Time left", "Created"], jobs.map(cells)));
}

const rowRate = (job) => `${rate(job.per_second.rows)} rows/s`;

function pageLinks(list, jobs) {
  const older = jobs.has_more && link(listAddress({ ...list, after: jobs.last_id }), "Older →");
  return el("div.row", list.after && link(listAddress({ ...list, after: "" }), "← Newest"), older && el("span.last", older));
}

function noJobs(list, jobs, fleet) {
  if (jobs.has_more) return el("p.soft", `None of these ${count(jobs.searched)} jobs matches. Older ones may.`);
  if (list.after) return el("p.soft", isFiltered(list) ? "No older job matches." : "There are no older jobs.");
  return isFiltered(list) ? el("p.soft", "No job matches.") : firstSteps(fleet);
}

function firstSteps(fleet) {
  const address = new URL(".", location).href.slice(0, -1);
  const model = Object.keys(fleet?.backlog ?? {})[0] ?? "MODEL";
  return [
    el("p", "There are no jobs yet. Submit a table or a Batch file, with your key in ", el("code", "WARMBATCH_API_KEY"), ":"),
    el("pre", `warmbatch submit reviews.csv --url ${address} --model ${model} --prompt 'Summarise: {{ text }}'`),
    el("p", "Or give OpenAI's client this address, and create a batch as usual:"),
    el("pre", `client = OpenAI(base_url="${address}/v1", api_key=KEY)`),
  ];
}

function workerTable({ workers }) {
  if (!workers.length) {
    return el("p.soft", "None is running. An autoscaled fleet starts them when there is work; else run ", el("code", "warmbatch worker --model NAME"), ".");
  }
  const cells = (worker) => [
    [worker.name, worker.last_failure && el("div.text.bad", worker.last_failure.message)],
    [badge(worker.state), el("small", worker.phase.replace("_", "-"))],
    [worker.model, el("small", [worker.device, worker.dtype].filter(Boolean).join(", "))],
    count(worker.rows),
  ];
  return table(["Worker", "State", "Model and device", "Rows"], workers.map(cells));
}

function backlogTable({ backlog }) {
  return table(["Model", "Shards left"], Object.entries(backlog).map(([model, shards]) => [text(model), count(shards)]));
}
