// The view of one job.

import { button, card, chart, count, counted, duration, el, jobLink, link, live, moment, percent, rate, table, text, tile } from "./parts.js";
import { isActive, isFinal, isPaused, labelLinks, progress, stateBadge, timeLeft } from "./status.js";

const SAMPLE_ROWS = 20;
const SAMPLE_MS = 15000;
const TABLE_FORMATS = { csv: "CSV", xlsx: "Excel", parquet: "Parquet", jsonl: "JSON lines" };

export async function loadJob(reader, id, listAddress) {
  const get = (part) => reader.get(`batches/${id}/${part}`);
  const job = await get("statistics");
  // A retry replaces rows of its sample as it runs. Any job's sample is read once more when it has ended.
  const isSettled = (sample) => isFinal(job) || (sample.length >= SAMPLE_ROWS && !job.retry_of);
  const isStillGood = (sample, age) => isSettled(sample) || (sample.length > 0 && age < SAMPLE_MS);
  const [spans, retries, sample] = await Promise.all([
    get("throughput"),
    isFinal(job) ? get("retries") : [],
    reader.recall(isFinal(job) ? "final sample" : "sample", () => get(`sample?limit=${SAMPLE_ROWS}`), isStillGood),
  ]);
  const view = [
    el("div.row.title", link(listAddress, "← Jobs"), el("h1", job.job), stateBadge(job), el("div.row.last", controls(job, retries))),
    facts(job, retries),
    tiles(job),
    card("Results", downloads(job)),
    throughput(job, spans),
    el("section.card.errors", el("h2", "Errors"), errorTable(job)),
    el("section.card.rows", el("h2", "A sample of prompts and answers"), sampleTable(job, sample)),
    job.shards.repeated > 0 && card("Shards that ran again", incidentTable(job)),
  ];
  return { view };
}

function controls(job, retries) {
  const data = { job: job.job };
  if (isActive(job)) {
    return [isPaused(job) ? button("Resume", "resume", data, ".primary") : button("Pause", "pause", data), button("Cancel", "cancel", data)];
  }
  // A retry has this job's failed rows, unless it ended before they were stored. So the next retry is one of it.
  const isRetried = retries.some((retry) => !isFinal(retry) || retry.rows.total > 0);
  const rows = counted(job.rows.failed, "failed row");
  return isFinal(job) && job.rows.failed > 0 && !isRetried && button("Retry failed rows", "retry", { ...data, rows }, ".primary");
}

function facts(job, retries) {
  const words = [job.model.name, `created ${moment(job.created_at)}`, job.priority && `priority ${job.priority}`];
  const kept = ". Its numbers and its results include the rows that it kept from that job.";
  const retried = (retry) => el("p.notice", "This job was retried as ", jobLink(retry.job), " ", stateBadge(retry), ". That job has the newer results.");
  return el(
    "div.facts",
    el("div.soft.text", words.filter(Boolean).join(" · ")),
    labelLinks(job),
    job.retry_of && el("p", "This is a retry of ", jobLink(job.retry_of), kept),
    retries.map(retried),
    job.error && el("p.notice", job.error),
    isPaused(job) ? el("p.notice", "This job is paused. No row runs until you resume it.") : job.waiting_for && el("p.notice", `Waiting for ${job.waiting_for}.`),
    job.notes.map((note) => el("p.soft.text", note)),
  );
}

function tiles(job) {
  const { rows, tokens, per_second: rates } = job;
  const saving = tokens.prompt && Math.max(0, 1 - tokens.prompt_computed / tokens.prompt);
  const repeated = job.shards.repeated ? counted(job.shards.repeated, "repeated shard") : "no shard ran again";
  return el(
    "div.tiles",
    el("div.card", el("span.soft", "Rows"), el("strong", count(rows.succeeded)), progress(job)),
    isFinal(job)
      ? tile("Took", duration(job.seconds.run), `${counted(rows.cut_off, "row")} cut off`)
      : tile("Time left", live(timeLeft(job) || "–"), counted(rows.total - rows.succeeded - rows.failed, "row")),
    tile("Tokens a second", count(rates.tokens), `${count(rates.completion_tokens)} generated, ${rate(rates.rows)} rows`),
    tile("Worker time", duration(job.worker_seconds), repeated),
    tile("Prefix saving", percent(saving), `${count(tokens.prompt_computed)} of ${count(tokens.prompt)} prompt tokens computed`),
  );
}

function downloads(job) {
  const { total, succeeded, failed } = job.rows;
  if (!total && isFinal(job)) return el("p.soft", "This job has no rows.");
  if (!succeeded && !failed) return el("p.soft", "You can download them once a row has finished.");
  const download = (label, query) => button(label, "download", { job: job.job, query });
  const output = job.table
    ? Object.entries(TABLE_FORMATS).map(([format, name]) => download(`Download output as ${name}`, `format=${format}`))
    : download("Download output", "format=jsonl");
  const rows = isFinal(job) ? "every row" : "the rows that have finished so far";
  return [
    el("p.soft", `The output has ${rows}, in input order, with the error of each one that failed.`),
    el("div.row", output, failed > 0 && download("Download errors", "only_errors=true")),
  ];
}

function throughput(job, spans) {
  const title = "Tokens a second, over time";
  const peak = Math.max(0, ...spans.map((span) => span.tokens_per_second));
  if (!peak) return card(title, el("p.soft", isFinal(job) ? "No token was computed." : "It shows once rows have been finishing for some seconds."));
  return card([title, el("small", ` · up to ${rate(peak)}`)], chart(spans, peak));
}

/** Rows are grouped by their error's code, and only the first row's message is known. */
function errorTable(job) {
  if (!job.failures.length) return el("p.soft", job.rows.failed ? "The causes show as shards finish." : "No row has failed.");
  const cells = (cause) => [
    count(cause.rows),
    [el("code", cause.code), el("small", cause.param)],
    [
      text(cause.line ? `${job.table ? "Row" : "Line"} ${count(cause.line)}: ${cause.message}` : cause.message),
      cause.line && cause.rows > 1 && el("small", "The other rows may have other messages. Download the errors to see each."),
    ],
  ];
  return table(["Rows", "Cause", "First example"], job.failures.map(cells));
}

function sampleTable(job, sample) {
  if (!sample.length) return el("p.soft", "No row has finished.");
  const cells = (row) => [
    [count(row.line), el("small", row.custom_id)],
    text(row.prompt),
    row.error ? el("div.text.bad", row.error) : [text(row.answer), row.finish_reason === "length" && el("small", "cut off at its limit")],
  ];
  return [
    el("p.soft", `This is a sample: ${count(sample.length)} of the job's ${counted(job.rows.total, "row")}, with long texts shortened. Download the output for all of them.`),
    table([job.table ? "Row" : "Line", "Prompt", "Answer"], sample.map(cells)),
  ];
}

function incidentTable({ incidents, shards }) {
  const cells = (incident) => [count(incident.shard), text(incident.worker), text(incident.cause), incident.at && moment(incident.at)];
  return [
    el("p.soft", "When a worker is lost, its shard keeps the rows that were stored, and the rest run again."),
    table(["Shard", "Worker", "Cause", "Noticed"], incidents.map(cells)),
    shards.repeated > incidents.length && el("p.soft", `${count(shards.repeated - incidents.length)} more are not listed.`),
  ];
}
