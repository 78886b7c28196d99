"""Has unittest or pytest collect and run the tests that nothing calls, and counts what they find."""

from __future__ import annotations

import inspect
import os
import types
import unittest
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .assertions import Plan, is_installed
from .handles import is_remote
from .surroundings import AroundTests

if TYPE_CHECKING:
    from .examiner import Tally

_HOOKS = ("setup_method", "setup_function", "setup_class", "setup_module", "teardown_")
_PYTEST_OPTIONS = "-c /dev/null --noconftest --assert=plain --capture=sys --tb=no -qq -p no:cacheprovider"


class Frameworks:
    """Runs unittest's and pytest's tests, and takes over the runners that the tests start themselves."""

    def __init__(self, module: types.ModuleType, plan: Plan, text: str, tally: Tally, around: AroundTests) -> None:
        self._module, self._plan, self._tally, self._around = module, plan, tally, around
        self._needs_pytest = "pytest" in plan.imports | plan.used or any(hook in text for hook in _HOOKS)
        self._done: set[tuple[type, str]] = set()
        # A runner that the tests start only prints what fails, or exits. So it reports to us instead.
        vars(unittest)["main"] = lambda *_, **__: types.SimpleNamespace(result=self._run_suite(self._test_cases()))
        runner: Any = unittest.TextTestRunner
        runner.run = lambda _, suite: self._run_suite(suite)
        if "pytest" in plan.imports | plan.used and is_installed("pytest"):
            self._prepare_pytest()

    def run_uncalled(self) -> None:
        own = self._own_names()
        functions = [value for name, value in own.items() if name.startswith("test") and inspect.isfunction(value)]
        for name, cls in own.items():
            if name.startswith("Test") and isinstance(cls, type) and not issubclass(cls, unittest.TestCase):
                methods = [name for name in dir(cls) if name.startswith("test") and callable(getattr(cls, name))]
                functions += [getattr(cls(), method) for method in methods]
        if self._needs_pytest or any(map(_takes_arguments, functions)):
            self._run_pytest(own)
        else:
            cases = [unittest.FunctionTestCase(_synchronous(function)) for function in functions]
            self._run_suite(unittest.TestSuite([self._test_cases(), *cases]))

    def _own_names(self) -> dict[str, Any]:
        """Without the program's objects, and the test functions that the tests call for themselves."""
        return {
            name: value
            for name, value in vars(self._module).items()
            if not is_remote(value)
            and name not in ("__getattr__", "__builtins__")
            and not (name.startswith("test") and name in self._plan.used and inspect.isfunction(value))
        }

    def _test_cases(self) -> unittest.TestSuite:
        module = types.ModuleType("__main__")
        vars(module).update(self._own_names())
        cases = _flatten(unittest.TestLoader().loadTestsFromModule(module))
        return unittest.TestSuite(case for case in cases if (type(case), case.id()) not in self._done)

    def _run_suite(self, suite: Any) -> unittest.TestResult:
        cases = list(_flatten(suite))
        self._done.update((type(case), case.id()) for case in cases)
        self._tally.found(len(cases))
        result = _Result(self._tally)
        unittest.TestSuite(cases).run(result)
        return result

    def _prepare_pytest(self) -> None:
        pytest = import_module("pytest")
        if not hasattr(self, "_pytest_main"):
            self._pytest_main = pytest.main
            vars(pytest)["main"] = lambda *_, **__: 0
            self._around.watch_monkeypatch()

    def _run_pytest(self, names: dict[str, Any]) -> None:
        if not is_installed("pytest"):
            self._tally.doubt("they need pytest, which is not installed")
            self._tally.fault(ModuleNotFoundError("pytest"))
            return
        self._prepare_pytest()
        module = types.ModuleType("__main__")
        ran = {cls for cls, _ in self._done}
        vars(module).update({name: value for name, value in names.items() if not any(value is cls for cls in ran)})
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        # pytest wants a file, and the program could read one. It is pointed at this one, and handed the module.
        arguments = [*_PYTEST_OPTIONS.split(), f"--rootdir={os.path.dirname(__file__)}", __file__]
        status = self._pytest_main(arguments, plugins=[_pytest_plugin(module, self._tally)])
        if status not in (0, 5) and not self._tally.failed:  # 5: it found no test.
            self._tally.fault(RuntimeError(f"pytest ended with status {status}"))
        self._run_suite(unittest.TestSuite(case for case in _flatten(self._test_cases()) if type(case) in ran))


def _flatten(suite: Any) -> Iterator[unittest.TestCase]:
    if isinstance(suite, unittest.TestSuite):
        for part in suite:
            yield from _flatten(part)
    else:
        yield suite


def _takes_arguments(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    needed = sum(one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD for one in parameters)
    return needed > len(getattr(function, "patchings", ())) or inspect.isgeneratorfunction(function)


def _synchronous(function: Any) -> Any:
    def test(*arguments: Any, **options: Any) -> None:
        result = function(*arguments, **options)
        if inspect.iscoroutine(result):
            result = import_module("asyncio").run(result)
        if result is False:
            raise AssertionError("a test returned False")

    return test


class _Result(unittest.TestResult):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally
        self._contacts = tally.link.contacts

    def stopTest(self, test: Any) -> None:
        super().stopTest(test)
        self._contacts = self._tally.link.contacts

    def addSuccess(self, test: Any) -> None:
        self._tally.passed()

    def addExpectedFailure(self, test: Any, err: Any) -> None:
        self._tally.skipped(self._tally.link.contacts)

    def addUnexpectedSuccess(self, test: Any) -> None:
        self._tally.fault(AssertionError("a test that should fail passed"))

    def addSkip(self, test: Any, reason: str) -> None:
        self._tally.skipped(self._contacts)

    def addError(self, test: Any, err: Any) -> None:
        self.failures.append((test, ""))
        self._tally.fault(err[1])

    addFailure = addError

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err is not None:
            self.addError(test, err)


def _pytest_plugin(module: types.ModuleType, tally: Tally) -> object:
    pytest: Any = import_module("pytest")

    class Module(pytest.Module):
        def _getobj(self) -> types.ModuleType:
            return module

    class Plugin:
        def pytest_pycollect_makemodule(self, module_path: Any, parent: Any) -> Any:
            return Module.from_parent(parent, path=module_path)

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                tally.fault(RuntimeError(f"pytest cannot collect them: {str(report.longrepr).strip()[-200:]}"))

        def pytest_collection_finish(self, session: Any) -> None:
            tally.found(len(session.items))

        @pytest.hookimpl(tryfirst=True)
        def pytest_pyfunc_call(self, pyfuncitem: Any) -> None:
            pyfuncitem.obj = _synchronous(pyfuncitem.obj)

        def pytest_runtest_logstart(self) -> None:
            self.contacts, self.settled = tally.link.contacts, False

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_runtest_makereport(self, call: Any) -> Any:
            report = (yield).get_result()
            if report.failed:
                error = call.excinfo.value if call.excinfo else AssertionError("a test that should fail passed")
                if isinstance(error, pytest.FixtureLookupError):
                    tally.doubt(f"they ask for {error.argname!r}, which is not a fixture")
                tally.fault(error)
            elif report.skipped and not self.settled:
                tally.skipped(tally.link.contacts if hasattr(report, "wasxfail") else self.contacts)
            elif call.when == "teardown" and not self.settled:
                tally.passed()
            self.settled |= not report.passed

    return Plugin()
