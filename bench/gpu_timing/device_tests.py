"""The stage that runs the tests with the `device` mark, the quick ones first."""

import pytest

from gpu_timing.records import DeviceTest, Note, Plan

STAGE = "device tests"


class _Reporter:
    """A pytest plug-in. It reports each test as it ends, since the time may not last for all."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=lambda item: item.get_closest_marker("slow") is not None)
        for item in items:
            self._plan.report(DeviceTest(name=item.nodeid, outcome="not finished"))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._report_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._plan.report(DeviceTest(name=report.nodeid, outcome=report.outcome))
        if report.failed:
            self._report_failure(report)

    def _report_failure(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        lines = report.longreprtext.splitlines()
        errors = [line.removeprefix("E").strip() for line in lines if line.startswith("E ")] or lines[-1:]
        self._plan.report(Note(stage=STAGE, level="failure", text=f"{report.nodeid}: {' '.join(errors)}"))


def run(plan: Plan) -> None:
    flags = ["-m", "device", "-q", "--tb=short", "-rN", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*flags, f"--basetemp={plan.folder}/tests", *plan.tests], plugins=[_Reporter(plan)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}.")
