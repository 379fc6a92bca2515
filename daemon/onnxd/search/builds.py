"""From a plan to a bundle with its settings. Each chain of rewrites is built only once."""

import contextlib
import functools
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from onnxd import messages as m
from onnxd.catalog.recipes import RECIPES
from onnxd.files import digest
from onnxd.messages import WORK, StageError
from onnxd.search import timing_cache
from onnxd.search.plan import Plan
from onnxd.search.target import Target

_GRAPH_NAME = re.compile(r"[\w-]+\.onnx")


class UnchangedError(Exception):
    """A recipe of the plan had nothing to do. The message says why."""


@dataclass(frozen=True)
class BuiltPlan:
    """A plan's graphs, before the provider has optimized them, and what its recipes reported."""

    model: m.Runnable
    facts: dict[str, Any]


class Builds:
    def __init__(self, target: Target) -> None:
        self._target = target
        # By the digest of the steps that led to it.
        self._outcomes: dict[str, m.Built] = {}

    @functools.cached_property
    def plain(self) -> m.Bundle:
        """The portable model, in a form that this provider's runtime loads."""
        return self.build(Plan()).model.bundle

    def build(self, plan: Plan) -> BuiltPlan:
        """Apply the plan's recipes, or raise UnchangedError or StageError."""
        lowering = self._lowering_steps()
        steps = (*lowering, *plan.steps)
        bundle, session = self._target.exported.bundle, self._target.session
        facts: dict[str, Any] = {}
        float_bundle, is_exact = bundle, True
        for count, step in enumerate(steps, 1):
            key = digest([asdict(earlier) for earlier in steps[:count]])[:16]
            if key not in self._outcomes:
                exact = float_bundle if RECIPES[step.recipe].needs_float else None
                request = m.Build(bundle, f"{WORK}/graphs/{key}", step.recipe, step.settings, exact)
                self._outcomes[key] = self._apply(plan, request)
            built = self._outcomes[key]
            if not built.bundle:
                if step in lowering:
                    raise StageError("opset", built.skipped or "", "Export it with an older opset.")
                raise UnchangedError(built.skipped)
            bundle, session = built.bundle, built.session.applied_to(session)
            facts |= built.facts
            is_exact = is_exact and RECIPES[step.recipe].loss == "exact"
            if is_exact:
                float_bundle = bundle
        return BuiltPlan(m.Runnable(bundle, plan.session.applied_to(session)), facts)

    def _lowering_steps(self) -> tuple[m.Step, ...]:
        """Every plan starts with these, if the model is too new for the provider's runtime."""
        exported, newest = self._target.exported, self._target.facts
        if exported.opset <= newest.opset and exported.ir_version <= newest.ir_version:
            return ()
        return (m.Step("lowered", {"opset": newest.opset, "ir_version": newest.ir_version}),)

    def _apply(self, plan: Plan, request: m.Build) -> m.Built:
        bundle, folder = request.bundle, request.folder
        files = [*bundle.paths, *bundle.at(folder).paths]
        built = self._target.run("optimize", plan, request, files)
        if built.bundle and not _only_adds_companions(bundle.at(folder), built.bundle):
            message = "The build names files that a recipe may not add."
            raise StageError("recipe", message, "Other candidates are not affected.")
        return built

    def compile(self, plan: Plan, model: m.Runnable, folder: str) -> m.Runnable:
        """If the provider compiles graphs, put the model into `folder` with its cache."""
        target = self._target
        if not target.provider.compiles:
            return model
        request = m.Compile(model, folder, target.options.ranges())
        compiled = model.bundle.at(folder)
        with contextlib.ExitStack() as stack:
            if target.provider.builds_engines:
                stack.enter_context(target.budget.paused())  # Builds have a deadline of their own.
                stack.enter_context(timing_cache.shared(target.stages))
            session = target.run("build", plan, request, [*model.bundle.paths, *compiled.paths])
        return m.Runnable(compiled, session)


def _only_adds_companions(expected: m.Bundle, built: m.Bundle) -> bool:
    """Whether `built` differs from `expected` only by companion graphs with plain names.

    The daemon publishes the files that a bundle names, and the worker may have run a drop's code.
    """
    if replace(built, companions=expected.companions) != expected:
        return False
    return all(_GRAPH_NAME.fullmatch(graph) for graph in built.companions)
