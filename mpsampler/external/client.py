"""What a simulator in another process calls to get actions from a policy server."""

import contextlib
import dataclasses
import math
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self

from mpsampler.data.arguments import one_of
from mpsampler.external import checks, protocol
from mpsampler.external.acting import ActingPolicy, Memory, write_step
from mpsampler.external.connection import Connection
from mpsampler.external.protocol import Message, RequestError
from mpsampler.external.step_queue import Step

#: A slow simulator sends what it has this often, which also keeps its episode from timing out.
_UPLOAD_SECONDS = 1.0


@dataclasses.dataclass
class _Episode:
    """An episode that this client has started.

    Attributes:
        n_sent: The actions that a server has taken, or that were lost with one.
        unsent: The steps of local inference that no server is known to have.
        sending: How many of those are in a request that has had no answer yet, and its id.
    """

    training: bool
    server_id: str
    n_sent: int = 0
    unsent: list[Step] = dataclasses.field(default_factory=list)
    sending: tuple[int, str] | None = None
    sent_at: float = dataclasses.field(default_factory=time.monotonic)
    memory: Memory = dataclasses.field(default_factory=Memory)


class _FailedCall(NamedTuple):
    """A call that raised without an answer, so that the server may or may not have applied it.

    Attributes:
        content: The method and its arguments.
        after_gap: Whether it follows another such call, of which the server has not been told.
    """

    content: bytes
    request_id: str
    after_gap: bool


class PolicyClient:
    """Plays episodes with the policy of a ``PolicyServerInput``.

    It connects at its first call. Several episodes may be open at once, each in its own thread.
    A call that gets no answer is repeated and counts once, and open episodes carry on when a
    server restarts. Any method raises ``RequestError`` if the server refuses it, and
    ``ConnectionError`` if there has been no server for ``timeout`` seconds.

    After a ``ConnectionError`` or an interrupt, you may repeat the call, and it still counts once.
    If you go on with another, the trainer learns from the steps on either side of the gap, and
    leaves the episode's return out of its results.

    Args:
        address: Such as "http://127.0.0.1:9900".
        inference_mode: "remote" asks the server for each action, and needs no torch. "local" acts
            with a copy of the policy, and sends its steps in groups.
        update_interval: In local mode, the fewest seconds between downloads of new weights.
            With None, only ``update_policy_weights`` downloads them.
        token: The server's token. By default the variable ``MPSAMPLER_TOKEN``, or else for a
            loopback address the token that this user's servers make.
        timeout: How long to keep trying a server that does not answer, in seconds.
    """

    def __init__(
        self,
        address: str,
        inference_mode: Literal["remote", "local"] = "remote",
        update_interval: float | None = 0.1,
        *,
        token: str | None = None,
        timeout: float = 30.0,
    ) -> None:
        one_of("inference_mode", inference_mode, "remote", "local")
        self._update_interval = math.inf if update_interval is None else update_interval
        for name, seconds in ("update_interval", self._update_interval), ("timeout", timeout):
            if not seconds >= 0:
                raise ValueError(f"{name} must be 0 or more, not {seconds!r}.")
        self._connection = Connection(address, token, timeout)
        self._local = inference_mode == "local"
        self._episodes: dict[str, _Episode] = {}
        self._failed: dict[str | None, _FailedCall] = {}
        self._server: Message = {"server_id": None}
        self._actions: checks.Values | None = None
        self._policy: ActingPolicy | None = None
        self._policy_lock = threading.Lock()
        self._updated_at = 0.0
        self._steps_at_once = protocol.MOST_STEPS

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        """Open an episode, and return its id.

        Args:
            episode_id: Must differ from those of all open episodes. By default one is drawn.
            training_enabled: If false, actions are greedy and the trainer never sees the steps.
        """
        with self._once("start_episode", episode_id, training_enabled) as request_id:
            reply = self._start(episode_id, training_enabled, 0, request_id)
            self._episodes[reply["episode_id"]] = _Episode(training_enabled, reply["server_id"])
        return str(reply["episode_id"])

    def get_action(self, episode_id: str, observation: Any) -> Any:
        """The policy's action for this observation, in the form that an env's ``step`` takes."""
        with self._once("get_action", episode_id, observation) as request_id:
            if self._local and episode_id in self._episodes:
                return self._act_locally(episode_id, observation)
            if self._actions is None:  # another client started this episode
                self._meet_server()
            assert self._actions is not None
            reply = self._send("get_action", episode_id, 1, request_id, observation=observation)
            return checks.first_row(self._actions.read(reply["action"]))

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Report an action that was chosen elsewhere. Only off-policy trainers accept it."""
        with self._once("log_action", episode_id, observation, action) as request_id:
            self._upload(episode_id)
            fields = {"observation": observation, "action": action}
            self._send("log_action", episode_id, 1, request_id, **fields)

    def log_returns(
        self, episode_id: str, reward: float, info: Mapping[Any, Any] | None = None
    ) -> None:
        """Add to the reward of the last action, or of the first if there has been none.

        An ``info`` replaces that action's earlier one.
        It travels as JSON and arrays. So keys become text, an enum its value, a dataclass a
        dict, other collections lists, and any other object its ``str``. A batch has a key such as
        "_a" under "info/_a", since it keeps those names for its masks.
        """
        info = protocol.as_plain(info)
        with self._once("log_returns", episode_id, reward, info) as request_id:
            episode = self._episodes.get(episode_id)
            if episode is None or not episode.unsent:
                self._send("log_returns", episode_id, 0, request_id, reward=reward, info=info)
                return
            step = episode.unsent[-1]
            # What the server would refuse must not get among the steps that wait to be sent.
            info = step.info if info is None else checks.read_info(protocol.as_received(info))
            step.reward, step.info = checks.read_reward(reward, step.reward), info
            episode.memory = dataclasses.replace(episode.memory, reward=step.reward)

    def end_episode(self, episode_id: str, observation: Any, truncated: bool = False) -> None:
        """Close an episode with its last observation.

        Args:
            truncated: Whether it was cut short, as by a time limit, and did not terminate. The
                trainer then counts on the value of that observation.
        """
        with self._once("end_episode", episode_id, observation, truncated) as request_id:
            self._upload(episode_id)
            fields = {"observation": observation, "truncated": truncated}
            self._send("end_episode", episode_id, 0, request_id, **fields)
            self._episodes.pop(episode_id, None)

    def update_policy_weights(self) -> None:
        """Download the newest weights now. In remote mode there is nothing to do."""
        if self._local:
            reply = self._connection.call("get_policy")
            if reply["server_id"] != self._server["server_id"]:
                self._meet_server()
            with self._policy_lock:
                self._policy = ActingPolicy.from_message(self._server, reply, self._policy)
                self._updated_at = time.monotonic()

    def close(self) -> None:
        """Close the sockets. Episodes that are still open will time out."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _once(self, method: str, episode_id: str | None, *arguments: Any) -> Iterator[str]:
        """Around each of the user's calls. It gives the id for the call's request."""
        request_id, gap = uuid.uuid4().hex, False
        if failed := self._failed.get(episode_id):
            if failed.content == protocol.dumps([method, *arguments]):
                request_id, gap = failed.request_id, failed.after_gap
            else:
                gap = method != "start_episode"
        try:
            if gap and episode_id:
                self._upload(episode_id)
                self._send("log_gap", episode_id, 1, None)
                gap = False
            self._failed.pop(episode_id, None)
            yield request_id
        except (RequestError, TypeError):  # it was refused, or could not be sent
            raise
        except BaseException:
            if episode_id is not None:  # an episode whose id never arrived just times out
                content = protocol.dumps([method, *arguments])
                self._failed[episode_id] = _FailedCall(content, request_id, gap)
            raise

    def _meet_server(self) -> None:
        server = self._connection.call("describe")
        with self._policy_lock:
            if server["server_id"] != self._server["server_id"]:
                self._actions = checks.Values(protocol.read_space(server["action_space"]), "action")
                self._server, self._policy = server, None

    def _start(
        self, episode_id: str | None, training: bool, start_step: int, request_id: str | None
    ) -> Message:
        if self._local and self._policy is None:  # may be refused, or take seconds to import torch
            self.update_policy_weights()
        reply = self._connection.call(
            "start_episode",
            request_id,
            episode_id=episode_id,
            training_enabled=training,
            start_step=start_step,
        )
        if reply["server_id"] != self._server["server_id"]:
            self._meet_server()
        self._follow(reply["policy_version"])
        return reply

    def _follow(self, version: int) -> None:
        policy, due = self._policy, time.monotonic() - self._updated_at >= self._update_interval
        if policy is None or (due and version != policy.version):
            self.update_policy_weights()

    def _send(
        self, method: str, episode_id: str, n_actions: int, request_id: str | None, **fields: Any
    ) -> Message:
        episode = self._episodes.get(episode_id)
        if episode is None:
            return self._connection.call(method, request_id, episode_id=episode_id, **fields)
        while True:
            if episode.server_id != self._server["server_id"]:
                self._carry_over(episode_id, episode)
                if method == "log_steps":
                    return {}
            try:
                reply = self._connection.call(method, request_id, episode_id=episode_id, **fields)
            except RequestError as error:
                if error.code == "unknown_episode":
                    self._meet_server()
                    if episode.server_id != self._server["server_id"]:
                        continue
                if error.code in ("unknown_episode", "episode_timed_out"):
                    del self._episodes[episode_id]
                raise
            episode.n_sent += n_actions
            return reply

    def _carry_over(self, episode_id: str, episode: _Episode) -> None:
        """To a server that has restarted, and knows nothing of the versions in unsent steps."""
        episode.n_sent += len(episode.unsent)
        episode.unsent, episode.sending = [], None
        # A start_step above 0 keeps its partial return out of the statistics.
        request_id = f"after-{episode.server_id}"
        reply = self._start(episode_id, episode.training, episode.n_sent, request_id)
        episode.server_id = reply["server_id"]

    def _act_locally(self, episode_id: str, observation: Any) -> Any:
        episode = self._episodes[episode_id]
        stale = time.monotonic() - episode.sent_at >= _UPLOAD_SECONDS
        if stale or len(episode.unsent) >= self._steps_at_once:
            self._upload(episode_id)  # only now is the last step's reward complete
        while True:
            with self._policy_lock:
                if self._policy is not None:
                    action, step, episode.memory = self._policy.act(
                        observation, episode.memory, episode.training
                    )
                    episode.unsent.append(step)
                    return action
            self.update_policy_weights()

    def _upload(self, episode_id: str) -> None:
        episode = self._episodes.get(episode_id)
        while episode is not None and episode.unsent:
            if episode.sending is None:
                episode.sending = min(len(episode.unsent), self._steps_at_once), uuid.uuid4().hex
            n, request_id = episode.sending
            steps = list(map(write_step, episode.unsent[:n]))
            try:
                reply = self._send("log_steps", episode_id, n, request_id, steps=steps)
            except RequestError as error:
                episode.sending = None
                if error.code != "body_too_large" or n == 1:
                    raise
                self._steps_at_once = n // 2
                continue
            episode.unsent, episode.sending = episode.unsent[n:], None
            episode.sent_at = time.monotonic()
            if reply:
                self._follow(reply["policy_version"])
