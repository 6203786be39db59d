// The two views, from the API's replies to elements.

import { badge, bar, button, card, chart, count, duration, el, link, moment, percent, rate, table, text, tile } from "./parts.js";

export const isFinal = (job) => ["completed", "failed", "expired", "cancelled"].includes(job.state);
const isRunning = (job) => job.state === "in_progress" && !job.paused && !job.waiting_for && job.per_second.rows + job.per_second.tokens > 0;
const rowsLeft = ({ rows }) => rows.total - rows.succeeded - rows.failed;
const timeLeft = (job) => (isRunning(job) && job.seconds_left != null ? duration(job.seconds_left) : "");
const stateOf = (job) => badge(job.paused ? "paused" : job.state);
const labelsOf = (job) => Object.entries(job.labels).map((pair) => pair.join("=")).join(", ");
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

export function overview({ jobs, fleet, datasets, account }, isFirstPage) {
  const running = jobs.data.filter(isRunning);
  const inState = (state) => fleet?.workers.filter((worker) => worker.state === state).length ?? 0;
  return [
    el(
      "div.tiles",
      account && tile("Rows queued", count(account.queued_rows), `of ${count(account.max_queued_rows)} allowed`),
      tile("Tokens a second", count(sum(running, (job) => job.per_second.tokens)), `${running.length} running below`),
      fleet && tile("Workers ready", count(inState("ready")), `${inState("starting")} starting`),
      account && tile("Tokens used", count(account.usage.input_tokens + account.usage.output_tokens), "by jobs that have ended"),
    ),
    card(
      "Jobs",
      jobs.data.length ? jobTable(jobs.data) : isFirstPage && firstSteps(fleet),
      el("div.row", !isFirstPage && link("", "← Newest"), jobs.has_more && el("span.last", link(`after/${jobs.data.at(-1).job}`, "Older →"))),
    ),
    fleet && el("div.pair", card("Workers", workerTable(fleet)), card("Backlog", backlogTable(fleet))),
    fleet?.team === "default" && datasets && [card("Schedules", scheduleTable(datasets.schedules)), card("Recipes", recipeList(datasets.recipes))],
  ];
}

export function jobView({ job, points, sample }) {
  const { rows, tokens } = job;
  const saving = tokens.prompt && Math.max(0, 1 - tokens.prompt_computed / tokens.prompt);
  const action = !isFinal(job) ? button("Cancel", "cancel") : rows.failed > 0 && button("Retry failed rows", "retry", ".primary");
  const facts = [job.model.name, `created ${moment(job.created_at)}`, job.priority && `priority ${job.priority}`, labelsOf(job)];
  return [
    el("div.row", link("", "← Jobs"), el("h1", job.job), stateOf(job), el("span.last", job.state !== "cancelling" && action)),
    el("div.soft.text", facts.filter(Boolean).join(" · "), job.retry_of && [" · a retry of ", link(`job/${job.retry_of}`, job.retry_of)]),
    job.error && el("p.notice", job.error),
    job.waiting_for && el("p.notice", `Waiting for ${job.waiting_for}.`),
    ...job.notes.map((note) => el("p.soft.text", note)),
    el(
      "div.tiles",
      el("div.card", el("span.soft", "Rows"), el("strong", count(rows.succeeded)), progress(job)),
      tile("Tokens a second", count(job.per_second.tokens), `${count(job.per_second.completion_tokens)} generated, ${rate(job.per_second.rows)} rows`),
      isFinal(job) ? tile("Took", duration(job.seconds.run), `${count(rows.cut_off)} rows were cut off`) : tile("Time left", timeLeft(job) || "–", `${count(rowsLeft(job))} rows`),
      tile("Prefix saving", percent(saving), `${count(tokens.prompt_computed)} of ${count(tokens.prompt)} prompt tokens computed`),
    ),
    throughput(job, points),
    card("Errors", errorTable(job)),
    el("section.card.rows", el("h2", "Prompts and answers"), sampleTable(sample)),
  ];
}

function progress(job) {
  const { total, succeeded, failed } = job.rows;
  const words = `${count(succeeded)} of ${count(total)}${failed ? `, ${count(failed)} failed` : ""}`;
  return [bar(total, { [isFinal(job) ? "good" : "going"]: succeeded, bad: failed }), el("small", total ? words : "no rows")];
}

function jobTable(jobs) {
  const cells = (job) => [
    [link(`job/${job.job}`, job.job), el("small", labelsOf(job))],
    [stateOf(job), job.waiting_for && el("small", `for ${job.waiting_for}`)],
    job.model.name,
    progress(job),
    (isFinal(job) || isRunning(job)) && job.per_second.rows > 0 && `${rate(job.per_second.rows)} rows/s`,
    timeLeft(job),
    moment(job.created_at),
  ];
  return el("div.jobs", table(["Job", "State", "Model", "Rows", "Rate", "Time left", "Created"], jobs.map(cells)));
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

function scheduleTable(schedules) {
  if (!schedules.length) return el("p.soft", el("code", "warmbatch schedule add"), " runs a recipe or a job by cron.");
  const cells = ({ name, cron, timezone, recipe, input, next, last }) => [
    [name, el("small", recipe ?? input)],
    [el("code", cron), el("small", timezone)],
    next && moment(next),
    last ? [badge(last.outcome), ` ${moment(last.due)}`, last.error && text(last.error)] : el("span.soft", "not yet"),
  ];
  return table(["Schedule", "Cron", "Next run", "Last run"], schedules.map(cells));
}

function recipeList(runs) {
  if (!runs.length) return el("p.soft", el("code", "warmbatch recipe submit"), " makes a dataset of exactly N accepted rows.");
  return runs.map((run) => {
    const most = Math.max(...run.steps.map((step) => step.rows));
    const cells = (step) => [text(step.name), count(step.rows), bar(most, { good: step.rows }), step.rejected > 0 && [count(step.rejected), el("small", step.reason)]];
    const accepted = `${count(run.accepted)}${run.wanted ? ` of ${count(run.wanted)}` : ""} accepted, ${moment(run.created_at)}`;
    return [
      el("div.row", el("b", run.recipe), badge(run.state), el("span.soft", accepted), run.job && el("span.last", link(`job/${run.job}`, "Its job →"))),
      run.error && el("p.bad", run.error),
      table(["Step", "Rows after it", "", "Rejected"], run.steps.map(cells)),
    ];
  });
}

function throughput(job, points) {
  const title = "Tokens a second, over time";
  const known = points.map(([at, , prompt, completion]) => [at, prompt + completion]);
  if (job.ended_at && job.seconds.run) {
    known.unshift([job.ended_at - job.seconds.run, 0]);
    known.push([job.ended_at, job.per_second.tokens * job.seconds.run]);
  }
  const spans = known.slice(1).flatMap(([to, tokens], at) => {
    const [from, before] = known[at];
    return to > from ? [[from, to, Math.max(0, tokens - before) / (to - from)]] : [];
  });
  if (!spans.length) return card(title, el("p.soft", isFinal(job) ? "No row ran." : "It shows once rows have been finishing for some seconds."));
  return card([title, el("small", ` · up to ${rate(Math.max(...spans.map((span) => span[2])))}`)], chart(spans));
}

function errorTable(job) {
  if (!job.failures.length) return el("p.soft", job.rows.failed ? "The causes show as shards finish." : "No row has failed.");
  const cells = (cause) => [count(cause.rows), [el("code", cause.code), el("small", cause.param)], cause.line && count(cause.line), text(cause.message)];
  return table(["Rows", "Cause", "First line", "Message"], job.failures.map(cells));
}

function sampleTable(sample) {
  if (!sample.length) return el("p.soft", "No row has finished.");
  const cells = (row) => [
    [count(row.line), el("small", row.custom_id)],
    text(row.prompt),
    row.error ? el("div.text.bad", row.error) : [text(row.answer), row.finish_reason === "length" && el("small", "cut off at its limit")],
  ];
  return table(["Line", "Prompt", "Answer"], sample.map(cells));
}
