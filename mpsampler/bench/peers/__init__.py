"""Other libraries as contenders. A peer's module is imported only inside that peer's process."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from mpsampler.bench.errors import require
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers.trial import fastest

__all__ = ["PEERS", "Peer"]


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    runner: str
    in_extra: bool = True
    """Whether the ``bench`` extra installs it. If not, it takes part only where it is found."""

    @property
    def takes_part(self) -> bool:
        return self.in_extra or find_spec(self.package) is not None

    def build(self, task: Task, configuration: str = "", **fixed: Any) -> Runner:
        require([self.package])
        return fastest(resolve_name(f"{__name__}.{self.runner}"), task, fixed, configuration)

    def contender(self, task: Task, *, versus: str | None = None, **fixed: Any) -> Contender:
        """The peer in its fastest configuration among those that agree with ``fixed``."""
        build = partial(self.build, task, **fixed)
        imports = (f"{__name__}.{self.runner.partition(':')[0]}",)
        # Its trial has warmed up all but the buffer of a whole call.
        return Contender(
            self.name, [build], versus, peer=True, optional=True, imports=imports, warm_ups=1
        )


PEERS = {
    peer.name: peer
    for peer in [
        Peer("EnvPool", "envpool", "with_envpool:EnvPool"),
        Peer("gymnasium SyncVectorEnv", "gymnasium", "with_gymnasium:Sync"),
        Peer("gymnasium AsyncVectorEnv", "gymnasium", "with_gymnasium:Async"),
        Peer("SB3 DummyVecEnv", "stable_baselines3", "with_sb3:Dummy"),
        Peer("SB3 SubprocVecEnv", "stable_baselines3", "with_sb3:Subproc"),
        Peer("TorchRL MultiSyncCollector", "torchrl", "with_torchrl:TorchRL"),
        Peer("Tianshou Collector", "tianshou", "with_tianshou:Tianshou"),
        Peer("PufferLib", "pufferlib", "with_pufferlib:PufferLib", in_extra=False),
    ]
}
