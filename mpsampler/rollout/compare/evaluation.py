"""One agent's way through a comparison: loaded, then sampled or reused, measured and filmed."""

import contextlib
import functools
import math
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mpsampler.data.multi_agent import AnyBatch, env_steps_of, policy_batches
from mpsampler.data.returns import episode_returns
from mpsampler.envs.resolver import as_update, name_of_env, with_render_mode
from mpsampler.errors import as_value_error, one_line
from mpsampler.rollout.agents import digests, sources
from mpsampler.rollout.agents.layers import with_hooks
from mpsampler.rollout.agents.loading import LoadedAgent, import_object, open_agent
from mpsampler.rollout.agents.policies import with_filter
from mpsampler.rollout.compare import clips, folders
from mpsampler.rollout.compare.curves import learning_curve
from mpsampler.rollout.compare.fingerprints import FingerprintSum
from mpsampler.rollout.compare.groups import run_of
from mpsampler.rollout.compare.playing import EnvSetup, Outcome, Task, kind_of
from mpsampler.rollout.compare.results import Result, Settings
from mpsampler.rollout.summary import as_json
from mpsampler.rollout.video.encoding import check_video_support
from mpsampler.store import EpisodeStore, StoreWriter
from mpsampler.store.episodes import separate, without_infos
from mpsampler.store.files import draft_of
from mpsampler.train.saving.saved import is_checkpoint, saved_env

_SAMPLING_SETTINGS = ("episodes", "seed", "explore", "max_episode_length", "activations")


class Evaluation:
    """Fills in one ``Result``. What the agent's files or code raise ends up there, as one line."""

    def __init__(self, result: Result, settings: Settings) -> None:
        self._result = result
        self._settings = settings
        self._recipe: dict[str, Any] = {}
        self._draft = draft_of(result.folder)
        self._writer: StoreWriter | None = None
        self._clip = result.folder / "clip.npz"

    @property
    def failed(self) -> bool:
        return self._result.error is not None

    def tasks(self) -> Iterator[Task]:
        """Loads the agent when first asked. The film comes last, as it needs the final folder."""
        tasks: list[Task] = []
        with self._failing():
            agent = self._open()
            self._result.reused = self._reuse()
            if not self._result.reused:
                tasks += self._sampling_tasks(agent)
            if self._settings.video:
                with self._without_video():
                    tasks += self._video_tasks(agent)
        return (task for task in tasks if not self.failed)

    def close(self) -> None:
        """Remove what has been sampled but not finished."""
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
            shutil.rmtree(self._draft, ignore_errors=True)

    def _open(self) -> LoadedAgent:
        result, spec = self._result, self._result.spec
        # Before loading: if a trainer replaces the file in between, the next run notices.
        files = digests.digest_of_files(spec.source)
        if spec.vec_normalize and is_checkpoint(spec.source):
            raise ValueError("vec_normalize is for SB3 zips. A checkpoint has its own filter.")
        env, env_config, allowed = spec.env_name, spec.env_config, self._settings.allow_pickle
        if spec.env_lender:
            with as_value_error("It has no env, and cannot take the first checkpoint's"):
                env, env_config = saved_env(spec.env_lender, allow_pickle=allowed)
        config: dict[str, Any] = {"env_config": env_config} if env_config else {}
        if spec.vec_normalize is not None:
            config["vec_normalize"] = spec.vec_normalize and str(spec.vec_normalize)
        with as_value_error("Cannot import its wrapper"):
            wrappers = [import_object(name) for name in spec.wrappers]
        agent = open_agent(
            spec.source,
            run=spec.run_name,
            env=env,
            config=config,
            explore=self._settings.explore,
            wrapper=functools.partial(_wrap, wrappers) if wrappers else None,
            allow_pickle=allowed,
        )
        result.algorithm, result.curve = agent.algorithm, learning_curve(spec.source)
        result.env = spec.env_name or name_of_env(agent.config.get("env", agent.env))
        variant = {
            "env_config": env_config,
            "wrapper": spec.wrappers,
            "unit_mask": spec.unit_mask,
        }
        self._recipe = {
            "name": spec.name,
            "agent": spec.source if isinstance(spec.source, str) else "checkpoint",
            "env": result.env,
            "files": files,
            "weights": digests.digest_of_agent(agent),
            "code": sources.digests_of_code(agent),
            "installation": self._settings.installation,
            **{name: getattr(self._settings, name) for name in _SAMPLING_SETTINGS},
            **{name: as_json(value) for name, value in variant.items() if value},
        }
        result.run = run_of(spec, agent, files)
        return agent

    def _policy(self, agent: LoadedAgent, *, record: bool) -> Any:
        masks = self._result.spec.unit_mask
        hooked = with_hooks(agent.policy, record=record, masks=masks) if record or masks else None
        if hooked is None and masks:
            raise ValueError(f"unit_mask needs torch layers, and {agent.algorithm} has none.")
        return with_filter(agent.policy if hooked is None else hooked, agent.observation_filter)

    def _reuse(self) -> bool:
        folder = self._result.folder
        if self._settings.force_rewrite or not folders.was_made_by(folder, self._recipe):
            return False
        try:
            self._measure(folder)
        except ValueError:  # the store is damaged, and sampling makes the same one again
            return False
        return True

    def _env_setup(
        self, agent: LoadedAgent, env: Any, most: int | None, record: Callable[[Any], Any] | None
    ) -> EnvSetup:
        limits = agent.horizon, self._settings.max_episode_length, most
        horizon = min(filter(None, limits), default=None)
        return EnvSetup(as_update(env), self._settings.seed, horizon, record)

    def _sampling_tasks(self, agent: LoadedAgent) -> list[Task]:
        settings = self._settings
        policy = self._policy(agent, record=settings.activations)
        setup = self._env_setup(agent, agent.stepped_env(), None, None)
        shutil.rmtree(self._draft, ignore_errors=True)  # left by a run that was killed
        self._writer = StoreWriter(self._draft / "episodes", allow_pickle=True)
        self._writer.describe(
            checkpoint=str(self._result.spec.source),
            seed=settings.seed,
            settings={"algorithm": agent.algorithm, **self._recipe},
            budget={"steps": None, "episodes": settings.episodes},
        )
        # In one batch, each agent's steps would get a row for every other agent's layers.
        kind = self if settings.activations else kind_of(setup)
        return [
            Task(policy, setup, kind, episode, functools.partial(self._store, episode))
            for episode in range(settings.episodes)
        ]

    def _video_tasks(self, agent: LoadedAgent) -> list[Task]:
        check_video_support()
        if self._result.reused and clips.is_whole(self._clip):
            self._result.clip = self._clip
            return []
        env = with_render_mode(agent.stepped_env(), "rgb_array")
        setup = self._env_setup(agent, env, clips.CLIP_STEPS, clips.FrameRecorder())
        return [Task(self._policy(agent, record=False), setup, kind_of(setup), 0, self._save_clip)]

    def _store(self, episode: int, outcome: Outcome) -> None:
        if self._writer is None:  # an earlier episode has failed
            return
        with self._failing():
            self._writer.add(without_infos(_batch_of(outcome)))
            if episode + 1 == self._settings.episodes:
                self._writer.finish()
                self._measure(self._draft)
                folders.commit(self._draft, self._result.folder, self._recipe)
                self.close()

    def _save_clip(self, outcome: Outcome) -> None:
        if not self.failed:
            with self._without_video():
                clips.save_clip(self._clip, _batch_of(outcome))
                self._result.clip = self._clip

    def _measure(self, folder: Path) -> None:
        """Always from the store, so that reused results are the same as fresh ones."""
        result, settings = self._result, self._settings
        total = FingerprintSum(settings.length, settings.normalize, settings.padding)
        batches = EpisodeStore(folder / "episodes").batches(unpickle=False)
        episodes = (episode for batch in batches for episode in separate(batch, 0))
        returns, lengths, has_layers = [], [], False
        for index, episode in enumerate(episodes):
            returns.append(float(episode_returns(episode)[0]))
            lengths.append(env_steps_of(episode))
            try:
                total.add(episode)
            except ValueError as error:
                raise ValueError(f"In episode {index}, {error}") from None
            if not math.isfinite(returns[-1]):
                raise ValueError(f"The return of episode {index} is {returns[-1]}.")
            keys = (str(key) for part in policy_batches(episode) for key in part.agent_infos)
            has_layers |= any(key.startswith("activations/") for key in keys)
        if len(returns) != settings.episodes:
            raise ValueError(f"The store has {len(returns)} episodes, not {settings.episodes}.")
        result.returns, result.lengths, result.fingerprint = returns, lengths, total.result()
        if left_out := result.fingerprint.left_out:
            result.notes.append(f"No spectrum of {', '.join(left_out)}: not a number.")
        if settings.activations and not has_layers:
            result.notes.append("No activations: the policy has no torch layers.")

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # an agent's module may call sys.exit
            self._result.error = _reason(error)
            self._result.fingerprint, self._result.reused = None, False
            self.close()

    @contextlib.contextmanager
    def _without_video(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._result.notes.append(f"No video: {_reason(error)}")


def _batch_of(outcome: Outcome) -> AnyBatch:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _wrap(wrappers: list[Callable[[Any], Any]], env: Any) -> Any:
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _reason(error: BaseException) -> str:
    """Without the worker and its number for the episode, which differ from run to run."""
    return re.sub(r"^worker \d+(?:, env 0)?(?:, episode \d+)?(,|:)? ", _opening, one_line(error))


def _opening(match: re.Match[str]) -> str:
    return "" if match[1] else "Its worker "
