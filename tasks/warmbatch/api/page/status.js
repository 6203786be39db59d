// What both views say about a job's status.

import { listAddress } from "./address.js";
import { badge, bar, count, duration, el, link } from "./parts.js";

export const isFinal = (job) => ["completed", "failed", "expired", "cancelled"].includes(job.state);
export const isActive = (job) => ["validating", "in_progress"].includes(job.state);
export const isPaused = (job) => job.paused && isActive(job);
export const isRunning = (job) => job.state === "in_progress" && !job.paused && !job.waiting_for && job.per_second.rows + job.per_second.tokens > 0;
export const timeLeft = (job) => (isRunning(job) && job.seconds_left != null ? duration(job.seconds_left) : "");

/** Only a job without a failed row is green. */
export function stateBadge(job) {
  if (isPaused(job)) return badge("paused");
  if (job.state !== "completed" || !job.rows.failed) return badge(job.state);
  return job.rows.succeeded ? badge("completed with errors", "mixed") : badge("every row failed", "bad");
}

export function progress(job) {
  const { total, succeeded, failed } = job.rows;
  const words = `${count(succeeded)} of ${count(total)}${failed ? `, ${count(failed)} failed` : ""}`;
  return [bar(total, { [isFinal(job) ? "good" : "going"]: succeeded, bad: failed }), el("small", total ? words : "no rows")];
}

/** Each label is a link to the jobs that have it. */
export function labelLinks(job) {
  const labels = Object.entries(job.labels).map((pair) => pair.join("="));
  return labels.length > 0 && el("div.labels", labels.map((label) => link(listAddress({ label }), label)));
}
