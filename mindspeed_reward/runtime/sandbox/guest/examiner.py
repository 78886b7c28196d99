"""The life of the process that runs the tests. The response runs in it only for a second opinion, never for a pass."""

from __future__ import annotations

import builtins
import contextlib
import sys
import types
from importlib import import_module

from .assertions import CAUGHT, SEEN, Plan, Step
from .encoding import came_over
from .explanations import Explainer
from .introspection import forward_introspection
from .link import Link, LinkBroken
from .names import Names
from .notes import Notes, describe
from .surroundings import AroundTests, wanted_by

# Tests with these words look at what an object is, which a handle may not show.
_INTROSPECTION = ("inspect", "pickle", "types", "dataclasses", "typing.", "weakref", "ctypes", "gc.", "dis.", ".__")


class Tally:
    """Tells the supervisor how the tests go.

    A `doubt` says that the tests may be at fault. The scorer then tries them with no program, which settles it.
    """

    def __init__(self, notes: Notes, link: Link, plan: Plan, text: str) -> None:
        self.link = link
        self.explainer = Explainer(text)
        self._introspects = any(word in text for word in _INTROSPECTION)
        self.failed = False
        self.passes = 0
        self._has_caught = False
        self._notes = notes
        self._statements = sum(step.is_test for step in plan.steps)
        self._expected, self._found = plan.uncalled, 0
        notes.write("total", str(self._statements + self._expected))

    def found(self, count: int) -> None:
        self._found += count
        self._notes.write("total", str(self._statements + max(self._expected, self._found)))

    def passed(self) -> None:
        if not (self.link.broken or self._has_caught):
            self.passes += 1
            self._notes.write("passed")
        self._has_caught = False
        self.explainer.forget()
        self.link.last_call = None

    def caught(self, awaits_error: bool) -> None:
        """Called from an `except` of the tests, which would go on as if nothing had failed."""
        error = sys.exc_info()[1]
        is_verdict = isinstance(error, AssertionError) and not came_over(error)
        if error and (is_verdict or not awaits_error or isinstance(error, NameError)):
            self.fault(error)
            self._has_caught = True

    def skipped(self, contacts_before: int) -> None:
        if self.link.contacts > contacts_before:  # The program brought it about.
            self.fault(AssertionError("a test was skipped after it had used the program"))
        else:
            self._expected -= 1
            self.found(-1)

    def fault(self, error: BaseException) -> None:
        is_first = not self.failed
        self.failed, self._has_caught = True, False
        if isinstance(error, LinkBroken) or self.link.broken:
            reason = self.link.broken
            self._notes.write(
                "ended" if reason == "ended" else "memory_limit" if "MemoryError" in reason else "crash", reason
            )
            return
        # pytest's own failures are not Exceptions, and neither is an exit that the tests choose.
        is_verdict = not came_over(error) and (isinstance(error, AssertionError) or not isinstance(error, Exception))
        self._notes.write_error(error, is_verdict)
        if is_first:
            self._notes.write("explanation", self.explainer.explain(error, self.link.last_call))
        if not is_verdict and not self.link.contacts:
            self.doubt(f"they fail before they use the program: {describe(error)}")

    def doubt(self, reason: str) -> None:
        self._notes.write("doubt", reason)

    def finish(self) -> None:
        if not self.failed:
            if self.link.broken:
                self.fault(LinkBroken())
            elif not self.passes:
                self.doubt("no test was found, or all were skipped")
                self.fault(AssertionError("no test ran"))
            else:
                self._notes.write("total", str(self.passes))  # One skip may have stood for a whole class.
        elif (self.link.relied_on_handles or self._introspects) and self._has_used_program:
            with contextlib.suppress(Exception, LinkBroken):
                if not self.link.has_blocked_a_cheat():
                    self._notes.write("relied_on_handles")
        self._notes.write("finished")

    @property
    def _has_used_program(self) -> bool:
        return bool(self.link.named or self.link.contacts) and not self.link.broken


def examine(tests: dict, keep_going: bool, link: Link, notes: Notes) -> None:
    try:
        plan = Plan(tests["assertions"], tests["entry_point"], tests["preamble"])
    except (SyntaxError, ValueError, RecursionError) as error:
        notes.write("bad_tests", str(error))
        return
    text = "\n".join(tests["assertions"])
    tally = Tally(notes, link, plan, text)
    module, solution = _modules(Names(plan.nodes, tests["entry_point"], link), text)
    link.surroundings = surroundings = AroundTests(wanted_by(text), module, solution)
    vars(module).update({CAUGHT: tally.caught, SEEN: tally.explainer.see})
    sys.modules["__main__"] = module
    if not link.is_direct:
        sys.modules["solution"] = solution
        forward_introspection(text)
    if not (_run_steps(plan.early_steps, module, tally, False) and _load_program(plan, module, wanted_by(text), tally)):
        if not all(step.is_test for step in plan.steps):
            tally.doubt("")  # Their setting up has not been tried.
        tally.finish()
        return
    if "patch" in text:
        surroundings.watch_mock()
    frameworks = None
    if plan.uncalled or "unittest" in text or "pytest" in text:
        from .frameworks import Frameworks  # Slow to import.

        frameworks = Frameworks(module, plan, text, tally, surroundings)
    if _run_steps(plan.steps, module, tally, keep_going) and frameworks:
        try:
            frameworks.run_uncalled()
        except BaseException as error:
            tally.fault(error)
    if tally.passes and not tally.failed and (plan.may_hide_failures or (plan.has_definitions and not link.contacts)):
        tally.doubt("they pass a program that does nothing")
    elif plan.only_asks_yes_or_no:
        believes = tally.passes and not tally.failed
        tally.doubt("they only ask the program whether its own results are right" if believes else "")
    tally.finish()


def _modules(names: Names, text: str) -> tuple[types.ModuleType, types.ModuleType]:
    def mentioned(name: str) -> object:  # For `patch("__main__.helper")`, but not for unittest's `setUpModule`.
        if name not in text:
            raise AttributeError(name)
        return names.of_program(name)

    module, solution = types.ModuleType("__main__"), types.ModuleType("solution")
    vars(module).update(__builtins__=names, __getattr__=mentioned, __file__="tests.py")
    # `import *` has nothing to bring, as the program's names are found anyway.
    vars(solution).update(__getattr__=names.of_program, __all__=[])
    return module, solution


def _load_program(plan: Plan, module: types.ModuleType, wanted: tuple[str, ...], tally: Tally) -> bool:
    given = tuple((step.defines, vars(module)[step.defines]) for step in plan.early_steps if step.defines)
    tools = _tools_of_tests(plan) if tally.link.is_direct else []
    before = [dict(vars(tool)) for tool in tools]
    try:
        tally.link.ask("load", given, wanted, plan.only_asks_yes_or_no)
        for tool, entries in zip(tools, before):  # noqa: B905
            if any(vars(tool).get(name) is not value for name, value in entries.items() if callable(value)):
                raise RuntimeError("the program replaced a function that the tests use")
    except BaseException as error:
        tally.fault(error)
        return False
    tally.link.contacts = 0
    return True


def _tools_of_tests(plan: Plan) -> list[object]:
    """What a program that shares the tests' process might change in order to pass."""
    modules = [import_module(name) for name in ("math", "unittest") if name in plan.imports | plan.used]
    return [builtins, *modules, *(module.TestCase for module in modules if module.__name__ == "unittest")]


def _run_steps(steps: list[Step], module: types.ModuleType, tally: Tally, keep_going: bool) -> bool:
    """Whether all were reached."""
    namespace = vars(module)
    for number, step in enumerate(steps):
        if step.defines and step.defines.lower().startswith("test") and step.defines in namespace:
            namespace[f"{step.defines}_{number}"] = namespace[step.defines]  # A second of one name must not hide it.
        try:
            try:
                exec(step.code, namespace)
            except SystemExit as exit:
                if exit.code or came_over(exit):
                    raise
        except BaseException as error:
            tally.fault(error)
            if not (keep_going and step.is_test):
                return False
        else:
            if step.is_test:
                tally.passed()
    return True
