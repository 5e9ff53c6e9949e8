"""Steps that go through the mailboxes, and every way back from there to the socket."""

import functools
import os
import signal

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import mpsampler as mps
from mpsampler.ipc import waiting
from mpsampler.ipc.mailbox import ORDERED, Mailbox, Mailboxes
from mpsampler.vector import usual_steps
from tests.doubles import STEP, CodedEnv
from tests.vector.doubles import SPACES, Echo, assert_same

PATIENCE = 20.0  # so that no load on the machine makes either side stop spinning


def patient(make_env, ordered=ORDERED):
    usual_steps.SPIN_SECONDS, usual_steps.ORDERED = PATIENCE, ordered
    return make_env()


@pytest.fixture
def make(closing, monkeypatch):
    """A vector env whose worker is listening, and an oracle that has taken the same steps."""
    monkeypatch.setattr(usual_steps, "SPIN_SECONDS", PATIENCE)

    def make(make_env, ordered=ORDERED, **options):
        env_fns = [functools.partial(patient, make_env, ordered)] * 3
        envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=1, **options))
        oracle = SyncVectorEnv([make_env] * 3, **options)
        assert_same(envs.reset(seed=0), oracle.reset(seed=0))
        for _ in range(10_000):
            before, actions = messages(envs), oracle.action_space.sample() * 0
            assert_same(envs.step(actions), oracle.step(actions))
            if messages(envs) == before or not ordered:
                return envs, oracle
        raise AssertionError("No step has gone through the mailbox.")

    return make


def messages(envs):
    return envs._workers.pool.backend.meter.messages


@pytest.mark.parametrize("ordered", sorted({ORDERED, False}))
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_steps_need_no_message_and_keep_each_dtype(make, mode, ordered):
    envs, oracle = make(functools.partial(Echo, SPACES["box"]), ordered, autoreset_mode=mode)
    rng, before = np.random.default_rng(0), messages(envs)
    for code in rng.choice(list("?bhilqBHILQefd"), 100):
        actions = rng.uniform(0, 2, (3, 2, 3)).astype(code)
        assert_same(envs.step(actions), oracle.step(actions))
    assert messages(envs) - before == (0 if ordered else 200)
    swapped = actions.astype(">f4")
    assert_same(envs.step(swapped)[:4], oracle.step(swapped)[:4])


class Moody(CodedEnv):
    """Its action says what else happens in a step."""

    def __init__(self):
        super().__init__(99, 99)
        self.action_space = spaces.Discrete(6)

    def step(self, action):
        if action == 1:
            raise KeyError("asked for")
        if action == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        *rest, info = super().step(action)
        return *rest, info | {3: {"wide": np.ones(2000)}, 4: {"huge": np.ones(9000)}}.get(
            action, {}
        )


@pytest.mark.parametrize("action", [3, 4])
def test_a_result_that_does_not_fit_comes_whole_and_its_step_is_taken_once(make, action):
    envs, oracle = make(Moody)
    for actions in np.array([[0, action, 0], [0, 0, 0], [action] * 3, [0, 0, 0]]):
        assert_same(envs.step(actions), oracle.step(actions))


def test_a_parent_that_stops_spinning_gets_the_same_step(make, monkeypatch):
    envs, oracle = make(Moody)
    monkeypatch.setattr(Mailboxes, "answers", lambda *_: None)
    for actions in np.full((4, 3), 5):
        assert_same(envs.step(actions), oracle.step(actions))


def test_other_calls_come_between_steps(make):
    envs, oracle = make(functools.partial(Echo, SPACES["discrete"]))
    for level in range(20):
        for own in envs, oracle:
            own.set_attr("level", level)
        for actions in np.full((level % 4, 3), level % 3):
            assert_same(envs.step(actions), oracle.step(actions))
        assert envs.get_attr("steps") == oracle.get_attr("steps")


def test_an_error_names_its_env_and_is_raised_once(make):
    envs, _ = make(Moody)
    last = envs.step(np.zeros(3, int))[0]
    with pytest.raises(mps.WorkerError, match="env 1, in step: KeyError") as caught:
        envs.step(np.array([0, 1, 0]))
    assert 'raise KeyError("asked for")' in str(caught.value)
    observations, _, _, truncated, info = envs.step(np.zeros(3, int))
    assert (observations == last).all() and truncated.all() and info["episode_interrupted"].all()
    assert [envs.step(np.zeros(3, int))[0][0, STEP] for _ in range(3)] == [0, 1, 2]


def test_a_death_truncates_and_the_next_worker_goes_on(make):
    envs, _ = make(Moody)
    last = envs.step(np.zeros(3, int))[0]
    observations, _, _, truncated, info = envs.step(np.array([0, 0, 2]))
    assert (observations == last).all() and truncated.all() and info["worker_restarted"].all()
    assert [envs.step(np.zeros(3, int))[0][0, STEP] for _ in range(5)] == [0, 1, 2, 3, 4]


def test_a_request_that_was_given_up_is_not_taken_later():
    memory, taken = memoryview(bytearray(128)), []
    parent, waiter = Mailboxes([memory]), waiting.Waiter(may_spin=True)
    waiter._was_short = True
    server = usual_steps.StepServer(Mailbox(memory), taken.append, memoryview(bytes(64)))
    parent.ask(ord("f"))
    server.listen(waiter)  # as after the reply to any job but a step
    assert not taken
    parent.ask(ord("d"))
    server.report(), server.report()
    assert taken == ["d"]
