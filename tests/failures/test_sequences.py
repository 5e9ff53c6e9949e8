"""Random sequences of calls, updates, kills, interrupts, streams and pickling, against a model.

``scripts/random_sequences.py`` runs many more of them.
"""

import contextlib
import itertools
import pickle
import signal
import sys
from collections import Counter

import hypothesis
import psutil
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mpsampler as mps
from tests.doubles import (
    EPISODE,
    LENGTH,
    STEP,
    TAG,
    CodedEnv,
    SwappableSums,
    WideEnv,
    check_coded,
)

PLACES = list(itertools.product(range(2), range(2)))


@contextlib.contextmanager
def interrupted(instant, kind):
    """Have a signal handler raise ``kind`` at that call or return, where Python runs handlers.

    Yields a list, which holds the exception afterwards if the block lasted that long.
    """
    fired, arrived, left = [], [], [instant]

    def handler(number, frame):
        fired.append(kind("from the handler"))
        raise fired[0]

    def count(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != contextlib.__file__:
            left[0] -= frame.f_code is not interrupted.__wrapped__.__code__
            if not left[0] and not fired:
                signal.raise_signal(signal.SIGTERM)

    previous, hook = signal.signal(signal.SIGTERM, handler), sys.unraisablehook
    sys.unraisablehook = lambda lost: arrived.append(lost.exc_value)  # Python's, in a finalizer
    try:
        sys.setprofile(count if instant else None)
        yield fired
    except kind as error:
        arrived.append(error)
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
        signal.signal(signal.SIGTERM, previous)
    assert arrived == fired


def instants(most):
    """0 stands for no interrupt. Plain integers would nearly all be small."""
    spread = st.randoms(use_true_random=True).map(lambda rng: int(most ** rng.random() ** 0.4))
    return st.just(0) | spread


KINDS = st.sampled_from([KeyboardInterrupt, TimeoutError, ValueError])
SIZES = st.sampled_from([1, 10, 80])


class Sequences(RuleBasedStateMachine):
    """Each update's value, and any task that goes with it, is the version that it would become."""

    def __init__(self, sampler_class):
        super().__init__()
        self.sampler_class, self.sampler = sampler_class, None
        self.version = self.task = self.steps = 0
        #: For each worker and env, the tag, episode and step that come next.
        self.next = {}
        #: The envs that may have abandoned an episode, or taken steps that counted unseen.
        self.abandoned, self.unseen = set(), set()
        self.rebuilds = Counter()  # how often each env may have been built again

    @initialize(fragments=st.booleans(), env=st.sampled_from([CodedEnv, WideEnv]))
    def start(self, fragments, env):
        self.fragments = fragments
        worker_class = mps.FragmentWorker if fragments else mps.VecWorker
        self.sampler = self.sampler_class(
            SwappableSums(), env, n_workers=2, n_envs=2, seed=0, worker_class=worker_class
        )

    def teardown(self):
        if self.sampler is not None:
            try:
                if sys.exception() is None:
                    self.collect("samples", 20, "none", 0, KeyboardInterrupt)
            finally:
                self.sampler.close()

    def check(self, batch, versions, *, whole=False):
        check_coded(batch, whole=whole or not self.fragments)
        [version] = set(batch.policy_versions)
        assert version in versions and (batch.agent_infos["value"] == version).all()
        assert (batch.agent_infos["state"][:, 0] == batch.observations[:, STEP]).all()
        assert (batch.episode_infos_by_episode["task"][batch.start_steps == 0] == self.task).all()
        self.steps += len(batch.rewards)
        for entry in batch.split():
            place = entry.worker_ids[0], entry.env_ids[0]
            self.check_start(place, *entry.observations[0, [TAG, EPISODE, STEP]])
            tag, episode, step, length = entry.last_observations[0, [TAG, EPISODE, STEP, LENGTH]]
            self.next[place] = (tag, episode + 1, 0) if step == length else (tag, episode, step)
            self.abandoned.discard(place)
            self.unseen.discard(place)

    def check_start(self, place, tag, episode, step):
        old_tag, *expected = self.next.get(place, (tag, 0, 0))
        if tag != old_tag:
            assert self.rebuilds[place] > 0
            self.rebuilds[place] -= 1
            expected = [0, 0]
        if place in self.unseen or (place in self.abandoned and step == 0):
            assert [episode, step] >= expected
        else:
            assert [episode, step] == expected

    def after_failure(self):
        self.abandoned.update(PLACES)
        self.rebuilds.update(PLACES)
        if self.sampler.total_env_steps > self.steps:  # the interrupt came as the call returned
            self.steps = self.sampler.total_env_steps
            self.unseen.update(PLACES)

    def obtain(self, call, size, *updates):
        if call == "samples":
            return self.sampler.obtain_samples(0, size, *updates)
        if call == "submit":
            return self.sampler.submit(size, *updates).result()
        self.abandoned.update(PLACES if self.fragments else ())
        if call == "exact":
            return self.sampler.obtain_exact_episodes(size // 10 + 1, *updates)
        return self.sampler.obtain_episodes(size // 5 + 1, *updates)

    @rule(
        call=st.sampled_from(["samples", "submit", "exact", "episodes"]),
        size=SIZES,
        update=st.sampled_from(["none", "agent", "agent and envs"]),
        instant=instants(2000),
        kind=KINDS,
    )
    def collect(self, call, size, update, instant, kind):
        new, batch = self.version + 1, None
        params = None if update == "none" else {"value": new}
        task = mps.SetAttrUpdate(task=new) if update == "agent and envs" else None
        call = "samples" if call == "submit" and instant else call  # it would go on unseen
        with interrupted(instant, kind) as fired:
            batch = self.obtain(call, size, params, task)
        if params and (not fired or self.sampler.agent_version == new):
            self.version, self.task = new, new if task else self.task
        if batch is None:
            self.after_failure()
        else:
            self.check(batch, [self.version], whole=call in ("exact", "episodes"))
            assert len(batch.rewards) >= size or call in ("exact", "episodes")
        if call in ("exact", "episodes") and self.fragments:
            self.abandoned.update(PLACES)

    @rule(
        call=st.sampled_from(["samples", "submit", "exact"]),
        updates=st.sampled_from(
            [
                ({"typo": -1}, None),
                ([{"value": -1}, {"typo": -1}], mps.SetAttrUpdate(task=-1)),
                ({"value": -1}, [mps.SetAttrUpdate(task=-1), mps.SetAttrUpdate(typo=-1)]),
                ({"value": -1}, [None, "CartPole-v1"]),
            ]
        ),
    )
    def bad_update(self, call, updates):
        with pytest.raises((mps.WorkerError, ValueError), match=r"KeyError|typo|same shapes"):
            self.obtain(call, 10, *updates)
        self.after_failure()

    @rule(
        size=SIZES,
        actions=st.lists(st.sampled_from(["read", "read", "update", "kill"]), max_size=6),
        ending=st.sampled_from(["drain", "drain", "leave", "bad update"]),
        instant=instants(5000),
        kind=KINDS,
    )
    def stream(self, size, actions, ending, instant, kind):
        stream, batches, sent = None, [], self.version
        if self.sampler_class is mps.LocalSampler:
            actions = [action for action in actions if action != "kill"]
        instant *= ending != "bad update" and "kill" not in actions
        with interrupted(instant, kind) as fired:
            stream = self.sampler.stream(size)
            for action in actions:
                if action == "read":
                    batches.append(next(stream))
                elif action == "update":
                    sent += 1
                    stream.update({"value": sent})
                else:
                    self.kill(len(batches) % 2)
            if ending == "drain":
                batches += stream.drain()
            elif ending == "bad update":
                stream.update({"typo": -1})
                with pytest.raises(mps.WorkerError, match="KeyError"):
                    batches.extend(stream)
            stream.close()
        if stream is not None:
            stream.close()
        sent -= bool(fired) and sent > self.version and self.sampler.agent_version < sent
        for batch in batches:
            self.check(batch, range(self.version, sent + 1))
        self.version = sent
        if fired or ending != "drain":
            self.after_failure()

    @precondition(lambda self: self.sampler_class is mps.MultiprocessingSampler)
    @rule(worker=st.integers(0, 1))
    def kill(self, worker):
        for process in psutil.Process().children(recursive=True):
            if process.pid == self.sampler.worker_pids[worker]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
                self.rebuilds.update(place for place in PLACES if place[0] == worker)

    @rule()
    def go_on_with_a_copy(self):
        with self.sampler as original:
            self.sampler = pickle.loads(pickle.dumps(original))
        self.rebuilds.update(PLACES)

    @invariant()
    def counters_agree(self):
        assert self.sampler.agent_version == self.version
        assert self.sampler.total_env_steps == self.steps


def run_sequences(sampler_class, examples, steps, seed=0):
    # A failure that depends on timing would not survive shrinking.
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=[hypothesis.Phase.generate],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    machine = hypothesis.seed(seed)(lambda: Sequences(sampler_class))
    run_state_machine_as_test(machine, settings=settings)


def test_in_one_process():
    run_sequences(mps.LocalSampler, examples=15, steps=25)


def test_with_worker_processes():
    run_sequences(mps.MultiprocessingSampler, examples=2, steps=12)
