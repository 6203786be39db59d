// What a job's buttons do. Each gets the `data-` attributes of its button, which name the job that was shown with it.
// It may return a `notice` to show, or a `job` to open.

import { post } from "./server.js";

export const ACTIONS = {
  async cancel({ job }) {
    if (confirm(`Cancel job ${job}? Its finished rows are kept.`)) await post(`batches/${job}/cancel`);
  },

  async pause({ job }) {
    await post(`batches/${job}/pause`);
  },

  async resume({ job }) {
    await post(`batches/${job}/resume`);
  },

  async retry({ job, rows }) {
    if (!confirm(`Run the ${rows} of job ${job} again?`)) return;
    // With this key, a second tab that still shows the button gets the same retry.
    const batch = await post(`batches/${job}/retry`, { "Idempotency-Key": `status-page-retry-${job}` });
    return { job: batch.id.replace("batch_", "") };
  },

  /** The browser follows a link and saves the reply itself, so the file is never in this page's memory. */
  async download({ job, query }) {
    const { path } = await post(`batches/${job}/results/link?${query}`);
    Object.assign(document.createElement("a"), { href: path, download: "" }).click();
    return { notice: "The download begins once the server has put the rows in order. For a large job, that takes minutes." };
  },
};
