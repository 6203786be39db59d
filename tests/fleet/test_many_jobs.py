"""What a pass of the controller reads does not grow with the number of active jobs."""

from collections import Counter

from support.fleet import plain
from warmbatch.fleet.controller.active_jobs import ActiveJobs
from warmbatch.fleet.controller.dispatch import FairShare, RunnableJob
from warmbatch.jobs import flags
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.records import Manifest, write_job
from warmbatch.storage import keys, records
from warmbatch.storage.store.directory import DirectoryStore


def test_a_team_with_many_jobs_gets_no_more_turns_than_one_with_few():
    jobs = [RunnableJob(name, 0, age, [0], "busy") for age, name in enumerate(plain(150))]
    turns = FairShare()
    waiting = turns.plan(jobs, [])
    late = [RunnableJob(name, 0, 999, range(99), "quiet") for name in "ab"]
    wanted = turns.plan([*jobs, *late], waiting)
    assert [job_id for job_id, _ in wanted[:4]] == ["row 0000", "a", "row 0001", "b"]
    assert Counter(job_id in "ab" for job_id, _ in wanted) == {True: 32, False: 32}
    assert (
        turns.plan([*jobs[2:], *(job._replace(free_shards=range(1, 99)) for job in late)], wanted[4:])[:60]
        == wanted[4:]
    )


def test_a_pass_takes_the_changed_jobs_and_a_few_others_until_it_has_seen_all(tmp_path):
    store = DirectoryStore(tmp_path)
    for number in range(300):
        job = new_job(now=number, input_name="in", model="m")
        flags.put(store, job.id, flags.OPEN)
        write_job(store, job)
        records.write(store, keys.manifest(job.id), Manifest([1]))
    jobs = ActiveJobs(store, listing_seconds=3)
    jobs.list_all()
    while jobs.has_unread:
        jobs.for_pass()
    flags.put(store, job.id, flags.PAUSED)
    jobs.list_some([job.id])
    passes = [jobs.for_pass() for _ in range(11)]
    assert (passes[0][0].flags, max(map(len, passes)) <= 33) == ({flags.OPEN, flags.PAUSED}, True)
    assert len({active.id for each in passes for active in each}) == 300
    store.delete_all(keys.job_flags(job.id))
    assert [active.id for active in jobs.list_some([job.id])] == [job.id]
