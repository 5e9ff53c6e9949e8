"""Which agents are runs of one way of training: those that differ in their seed alone."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mpsampler.rollout.agents.loading import LoadedAgent
from mpsampler.rollout.agents.sb3_models import training_settings
from mpsampler.rollout.compare.agent_list import AgentSpec
from mpsampler.rollout.summary import as_json
from mpsampler.store.manifest import first_difference
from mpsampler.train.saving.saved import is_checkpoint

_SAYS_SEED = re.compile(r"(.+?)[\s_./-]+(?:seed|run|#)[\s_=-]?\d+(?:\.zip)?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)[\s_/-]+\d+(?:\.zip)?")
#: The config keys that say only where a run reports to.
_OUTPUT_KEYS = ("output", "log_level")


class Run(NamedTuple):
    """How an agent came about.

    Attributes:
        settings: All that is known of how it was trained and is played, but its seed.
        identity: What tells it from other runs: its seed, or failing that its bytes or its name.
        is_recorded: Whether its file says how it was trained. One's own function does not.
    """

    settings: dict[str, Any]
    identity: str
    is_recorded: bool


def run_of(spec: AgentSpec, agent: LoadedAgent, files_digest: str) -> Run:
    config = {key: own for key, own in agent.config.items() if key not in _OUTPUT_KEYS}
    config["vec_normalize"] = bool(config.get("vec_normalize"))  # each run has its own file
    config |= {"wrapper": spec.wrappers, "unit_mask": spec.unit_mask}
    if isinstance(spec.source, str):
        return Run(as_json(config), spec.source, is_recorded=False)
    if not is_checkpoint(spec.source):
        file = spec.source if spec.source.exists() else Path(f"{spec.source}.zip")
        config |= training_settings(file)
    seed = config.pop("seed", None)
    identity = files_digest if seed is None else f"seed {seed}"
    return Run(as_json({"algorithm": agent.algorithm, **config}), identity, is_recorded=True)


def find_groups(runs: Mapping[str, Run]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The names in each group, and why others whose names say that they are seeds form none.

    A name only proposes a group. A bare number, as in "width-64", proposes one only where the
    settings can be checked.
    """
    proposed: dict[str, list[str]] = defaultdict(list)
    for name, run in runs.items():
        if match := _SAYS_SEED.fullmatch(name) or (run.is_recorded and _NUMBERED.fullmatch(name)):
            proposed[match[1]].append(name)
    groups: dict[str, list[str]] = {}
    notes: dict[str, str] = {}
    for group, names in proposed.items():
        if obstacle := _obstacle(runs[name] for name in names):
            marked = filter(_SAYS_SEED.fullmatch, names)
            notes |= dict.fromkeys(marked, f"Not pooled as {group!r}: {obstacle}.")
        elif len(names) > 1:
            groups[group] = names
    return groups, notes


def _obstacle(runs: Iterable[Run]) -> str | None:
    first, *others = runs
    for other in others:
        if change := first_difference(other.settings, first.settings):
            return f"one run has {change}"
    if len({run.identity for run in (first, *others)}) <= len(others):
        return "two are the same run, or have the same seed"
    return None
