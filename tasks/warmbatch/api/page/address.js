// What the address says to show: `#job/ID` for a job, and `#jobs?state=…&label=…&model=…&after=…` for the list.

const LIST_FIELDS = ["state", "label", "model", "after"];

/** Returns the list's fields as a query, without the empty ones. The API takes the same query. */
export function listQuery(fields) {
  return new URLSearchParams(LIST_FIELDS.filter((name) => fields[name]).map((name) => [name, fields[name]])).toString();
}

export const jobAddress = (id) => `#job/${id}`;
export const listAddress = (fields) => (listQuery(fields) ? `#jobs?${listQuery(fields)}` : "#");

/** Returns either `{ job }` or `{ list }`. */
export function readAddress() {
  const [, job] = location.hash.match(/^#(?:job\/(?:batch_)?|batch_)(\w+)$/) ?? [];
  if (job) return { job };
  const query = new URLSearchParams(location.hash.match(/^#jobs\?(.*)$/)?.[1]);
  return { list: Object.fromEntries(LIST_FIELDS.map((name) => [name, query.get(name) ?? ""])) };
}

/** A link may bring the key. Browsers send a fragment to no server, and it is taken out of the address at once. */
export function takeKeyFromAddress() {
  const [, key] = location.hash.match(/^#key=([!-~]+)$/) ?? [];
  if (key) history.replaceState(null, "", location.pathname);
  return key;
}
