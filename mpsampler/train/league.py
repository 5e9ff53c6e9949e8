"""The methods by which opponents join and leave a trainer's league."""

from collections.abc import Mapping
from typing import Any

from mpsampler.train.config.changes import ConfigWatcher
from mpsampler.train.experience.collector import Collector
from mpsampler.train.policies import Policy
from mpsampler.train.policy_set import PolicySet
from mpsampler.train.saving.values import pickled_names

_OWN = object()


class League:
    """The part of ``Trainer`` that changes which policies there are."""

    _policies: PolicySet
    _collector: Collector
    _watcher: ConfigWatcher

    def add_policy(self, policy_id: str, policy: Policy | None = None) -> Policy:
        """Give the matchmaker a new opponent, which is not trained, and return it.

        The config's ``multiagent.policies`` then lists it, and checkpoints hold it.

        Args:
            policy: One from ``get_policy``, of which the opponent is a copy, with its filter. By
                default the only one that is trained. ``set_weights`` can then give it others.

        Raises:
            ValueError: If the config has no matchmaker, or the id is taken.
        """
        opponent = self._policies.add_copy(policy_id, policy)
        self._note_policies()
        self._collector.add_policy(policy_id)
        return opponent

    def remove_policy(self, policy_id: str) -> None:
        """Take an opponent from the matchmaker. Running episodes finish with it.

        Raises:
            ValueError: If the config has no matchmaker, or the policy is unknown, is being
                trained, or is your own fixed one.
        """
        policy_id = self._policies.remove(policy_id)
        self._note_policies()
        self._collector.remove_policy(policy_id)

    def _saved_entries(self, contents: Mapping[str, Any]) -> dict[str, object]:
        """A checkpoint's entries in order, with ``_OWN`` where the trainer's policy will do.

        An id may have gone to another kind of opponent since. That cannot be told of a pickled
        entry, so an opponent that is present needs no permission to unpickle.
        """
        policies = self._policies
        if policies.matchmaker is None:
            return {}
        entries = dict(contents["config"]["multiagent"]["policies"])
        for key, entry in entries.items():
            can_be_built = key in contents["policies"] and key not in policies.trained
            is_hidden = key in policies.entries and any(pickled_names(entry))
            if is_hidden or not can_be_built:
                entries[key] = _OWN
        return entries

    def _take_policies(self, state: Mapping[str, Any], entries: Mapping[str, object]) -> None:
        """Like the policies' ``set_state``, but a league first gets that state's opponents."""
        if self._policies.matchmaker is not None:
            own = self._policies.entries
            entries = {key: own.get(key) if x is _OWN else x for key, x in entries.items()}
            self._policies.take_opponents(state["policies"], entries)
            self._note_policies()
        self._policies.set_state(state)

    def _note_policies(self) -> None:
        """Keep the config such that it builds the present policies."""
        policies = self._policies
        own = {"policies": dict(policies.entries), "policies_to_train": list(policies.trained)}
        self._watcher.set_within("multiagent", own)
