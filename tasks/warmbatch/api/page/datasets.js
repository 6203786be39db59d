// The schedules and the recipes, which the default team sees below its jobs.

import { jobAddress, listAddress } from "./address.js";
import { badge, bar, count, counted, el, link, moment, table, text } from "./parts.js";

const jobsOfRun = (id) => link(listAddress({ label: `run=${id}` }), "Its jobs →");

export function scheduleTable(schedules) {
  if (!schedules.length) return el("p.soft", el("code", "warmbatch schedule add"), " runs a recipe or a job by cron.");
  const cells = (schedule) => [
    [link(listAddress({ label: `schedule=${schedule.name}` }), schedule.name), el("small", schedule.recipe ?? schedule.input)],
    [el("code", schedule.cron), el("small", schedule.timezone)],
    schedule.next && moment(schedule.next),
    lastRuns(schedule),
    missedRuns(schedule),
  ];
  return table(["Schedule", "Cron", "Next run", "Last run", "Did not run"], schedules.map(cells));
}

/** While a run is going, the one before it shows too, so that the new run does not hide a failure. */
function lastRuns({ recipe, last, last_ended: ended }) {
  if (!last) return el("span.soft", "not yet");
  const linkTo = (run) => (recipe ? jobsOfRun(run.id) : link(jobAddress(run.id), "Its job →"));
  const shown = (run) => el("div.run", badge(run.outcome), ` ${moment(run.due)} `, run.id && run.outcome !== "deleted" && linkTo(run), run.error && text(run.error));
  return [shown(last), ended && ended.due !== last.due && shown(ended)];
}

function missedRuns({ recently_missed: missed, missed_at: missedAt }) {
  if (!missed.length) return missedAt && el("span.soft", `none since ${moment(missedAt)}`);
  return missed.map((runs) => el("div.bad", `${counted(runs.count, "run")} ${runs.decision}, ${runs.count > 1 ? "the last " : ""}due ${moment(runs.due)}`));
}

export function recipeList(runs) {
  if (!runs.length) return el("p.soft", el("code", "warmbatch recipe submit"), " makes a dataset of exactly N accepted rows.");
  return runs.map((run) => {
    const most = Math.max(...run.steps.map((step) => step.rows));
    const cells = (step) => [text(step.name), count(step.rows), bar(most, { good: step.rows }), step.rejected > 0 && [count(step.rejected), el("small", step.reason)]];
    const accepted = `${count(run.accepted)}${run.wanted ? ` of ${count(run.wanted)}` : ""} accepted, ${moment(run.created_at)}`;
    return [
      el("div.row", el("b", run.recipe), badge(run.state), el("span.soft", accepted), run.job && el("span.last", jobsOfRun(run.run))),
      run.error && el("p.bad", run.error),
      table(["Step", "Rows after it", "", "Rejected"], run.steps.map(cells)),
    ];
  });
}
