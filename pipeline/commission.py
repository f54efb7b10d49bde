"""One bundle that a build has to make."""

from dataclasses import dataclass

from moeforge.engines.targets import Target
from moeforge.gates.budget import Budget
from moeforge.pipeline.workspace import Workspace
from moeforge.runtime.manifest import Recipe


@dataclass(frozen=True)
class Commission:
    target: Target
    recipe: Recipe
    budget: Budget
    workspace: Workspace
    files_given: dict[str, str]  # by option, for the command that builds the bundle again
