"""A plan: the recipes that make a candidate, in order."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import Any

from onnxd import messages as m
from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.messages import wire

BASELINE = "baseline"


@dataclass(frozen=True)
class Choice:
    """One use of a recipe. `label` is its part of the candidate's name, such as "int8-mixed3"."""

    recipe: str
    label: str
    rewrites: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    session: m.SessionChanges = field(default_factory=m.SessionChanges)


@dataclass(frozen=True)
class Plan:
    """The recipes that make one candidate. The baseline's plan has none."""

    choices: tuple[Choice, ...] = ()

    @classmethod
    def from_record(cls, record: Any) -> Plan | None:
        """Decode a stored plan, or return None if it cannot be replayed.

        Releases up to 0.2 stored no `choices`, and a plan may name a recipe that no longer exists.
        """
        if not record or "choices" not in record:
            return None
        plan = wire.decode(cls, record)
        return plan if all(recipe in RECIPES for recipe in plan.recipes) else None

    def record(self) -> dict[str, Any]:
        """The plan as a result stores it. Only `choices` is read back."""
        changes = asdict(self.session)
        return {
            "name": self.name,
            "is_lossy": bool(self.lossy_recipes),
            "steps": [asdict(step) for step in self.steps],
            "session": {key: value for key, value in changes.items() if value not in (None, {})},
            "choices": [asdict(choice) for choice in self.choices],
        }

    def then(self, recipe: Recipe, label: str = "", **settings: Any) -> Plan:
        """This plan plus the recipe. `label` and `settings` override its name and settings."""
        choice = Choice(
            recipe.name,
            label or recipe.name,
            bool(recipe.rewrite),
            recipe.settings | settings,
            recipe.session,
        )
        return Plan((*self.choices, choice))

    def then_label(self, label: str) -> Plan:
        """A plan that is never built. It only names a result, such as a skipped one."""
        return Plan((*self.choices, Choice("", label)))

    @property
    def last(self) -> Choice:
        return self.choices[-1]

    def without_last(self) -> Plan:
        return Plan(self.choices[:-1])

    def with_last_changed(self, label: str, **settings: Any) -> Plan:
        changed = replace(self.last, label=label, settings=self.last.settings | settings)
        return Plan((*self.choices[:-1], changed))

    def starts_with(self, other: Plan) -> bool:
        return self.choices[: len(other.choices)] == other.choices

    @property
    def is_baseline(self) -> bool:
        return not self.choices

    @property
    def name(self) -> str:
        return "+".join(choice.label for choice in self.choices) or BASELINE

    @property
    def recipes(self) -> list[str]:
        return [choice.recipe for choice in self.choices]

    @property
    def steps(self) -> tuple[m.Step, ...]:
        """The rewrites of the graph."""
        rewrites = (choice for choice in self.choices if choice.rewrites)
        return tuple(m.Step(choice.recipe, choice.settings) for choice in rewrites)

    @property
    def session(self) -> m.SessionChanges:
        changes = m.SessionChanges()
        for choice in self.choices:
            changes = changes.then(choice.session)
        return changes

    @property
    def lossy_recipes(self) -> list[Recipe]:
        rows = (RECIPES[step.recipe] for step in self.steps)
        return [recipe for recipe in rows if recipe.loss != "exact"]

    @property
    def is_quantized(self) -> bool:
        return any(recipe.loss == "quantized" for recipe in self.lossy_recipes)

    @property
    def is_final(self) -> bool:
        """Whether its graph is published as the recipes wrote it."""
        return any(RECIPES[step.recipe].is_final for step in self.steps)

    def before_loss(self) -> Plan:
        """The choices before the first lossy one."""
        lossy = [recipe.name for recipe in self.lossy_recipes]
        return Plan(tuple(takewhile(lambda choice: choice.recipe not in lossy, self.choices)))
