"""Finding the generators that a worker seeds.

A generator that exists once for the caller, and in a copy for each worker, gets a stream of its
own in each. So does one that a factory makes without a seed. One that a factory seeds is left
alone, as it would be in a single process.
"""

import functools
import pickle
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from gymnasium import Space

from mpsampler.caller import imports, registries, variables
from mpsampler.envs import reachable
from mpsampler.envs.reachable import MOST_OBJECTS, Definition
from mpsampler.envs.updates import layers_of, sub_envs_of
from mpsampler.ipc.pickling import GLOBAL_GENERATORS
from mpsampler.seeding.entropy import Unseeded
from mpsampler.seeding.generators import (
    RandomSource,
    bits_of,
    derive,
    generator_types,
    seed_generators,
    state_of,
    torch_generators,
)
from mpsampler.seeding.jax_keys import JaxKeys, keys_in, may_be_key

_Places = list[tuple[tuple[str, ...], list[RandomSource]]]
#: By module, the ids of its variables and the generators in them: each local worker asks again.
_searched: dict[str, tuple[list[int], _Places]] = {}


class _Lending(threading.local):
    #: Set while a worker runs on the caller's thread, where it uses the caller's own classes
    #: and modules. It is told of each generator that those refer to, before that is seeded.
    borrow: Callable[[RandomSource], None] | None = None
    #: False while a worker of a sampler with ``reseed_generators=False`` runs.
    search = True


lending = _Lending()


def find_generators(obj: object) -> list[RandomSource]:
    """The generators and spaces that ``obj`` holds or its code uses, which its copies share."""
    if not lending.search or _only_arrays(obj):  # as most parameters are
        return []
    held, in_code = _search([obj], reachable.own_code([obj]))
    return _distinct(held + in_code)


def generators_in_globals(obj: object) -> list[RandomSource]:
    """Those that came along with a script's classes and functions in ``obj``."""
    return _search([obj], _travels_by_value)[1] if lending.search else []


def generators_of_env(
    env: object, copies: list[RandomSource], unseeded: Unseeded
) -> list[RandomSource]:
    """Those to seed in an env that has just been built or updated, beside gymnasium's own.

    Args:
        copies: The generators that were there before, which other envs may have too.
    """
    if not lending.search:
        return []
    layers = [layer for each in (env, *sub_envs_of(env)) for layer in layers_of(each)]
    held, in_code = _search(layers, reachable.own_code(layers), MOST_OBJECTS)
    others = [generator for generator in held if generator not in unseeded]
    own = without(others, copies + in_code)
    states = set(map(_fingerprint, copies if own else ())) - {None}
    on_purpose = [generator for generator in own if _fingerprint(generator) not in states]
    gymnasiums = [reachable.attributes_of(layer).get("_np_random") for layer in layers]
    return without(_distinct(held + in_code), on_purpose + gymnasiums)


def shared_generators(groups: Sequence[object]) -> list[list[RandomSource]]:
    """For each group of objects, its generators that another group's copy would hold too."""
    every = [reachable.find_instances(own, generator_types(), in_code=True) for own in groups]
    holders = Counter(id(generator) for found in every for generator in without_globals(found))
    return [[generator for generator in found if holders[id(generator)] > 1] for found in every]


def seed_modules_and_ids(seed: int) -> None:
    """Seed the generators in the user's modules and in registered specs, before an env is built.

    Those that a worker loads later are seeded as they arrive. Each seed follows from the name of
    the generator's place, so it does not matter which others have been loaded.
    """
    listener = functools.partial(_seed_arrival, seed, {})
    for name, arrival in (*imports.users_modules().items(), *registries.specs_with_objects()):
        listener(name, arrival)
    if lending.borrow is None:
        imports.listeners["seeds"] = listener


def _seed_arrival(seed: int, seeded: dict[int, RandomSource], name: str, arrival: object) -> None:
    for path, found in _generators_by_place(name, arrival):
        for index, generator in enumerate(found):
            if id(generator) not in seeded:  # another module may have imported it by name
                seeded[id(generator)] = generator
                if lending.borrow is not None:
                    lending.borrow(generator)
                seed_generators([generator], derive(seed, name, *path, index=index))


def _generators_by_place(name: str, arrival: object) -> _Places:
    """Of a module, or of a spec, which is a single place."""
    kinds = generator_types()

    def among(objects: list[object]) -> list[RandomSource]:
        return without_globals(each for each in objects if issubclass(type(each), kinds))

    if type(arrival) is not types.ModuleType:
        held = reachable.held_by([arrival], kinds, MOST_OBJECTS)
        return [((), among(held + reachable.used_by(held, kinds, _travels_by_value)))]
    values = list(map(id, vars(arrival).values()))
    if name not in _searched or _searched[name][0] != values:
        _searched[name] = (
            values,
            [
                (path, found)
                for path, value in variables.places(arrival)
                if not (type(value) in reachable.PLAIN or type(value) in (type, types.ModuleType))
                if (found := among(reachable.held_by([value], kinds, MOST_OBJECTS)))
            ],
        )
    return _searched[name][1]


def borrow_generators(obj: object) -> None:
    """On the caller's thread, keep the caller's states of the generators in its own ``obj``."""
    if lending.borrow is not None:
        for generator in find_generators(obj):
            lending.borrow(generator)


def without(generators: list[RandomSource], others: list[RandomSource]) -> list[RandomSource]:
    """Those of ``generators`` that are not among ``others``."""
    taken = set(map(_identity, others))
    return [generator for generator in generators if _identity(generator) not in taken]


def _search(
    roots: list[object], follows: Callable[[Definition], bool], most: int | None = None
) -> tuple[list[RandomSource], list[RandomSource]]:
    """The generators that ``roots`` hold, and those that their code uses."""
    kinds = (*generator_types(), Space)
    arrays = (sys.modules["jax"].Array,) if "jax" in sys.modules else ()  # a key wraps another
    held = reachable.held_by(roots, kinds + arrays, most)
    # A class may keep a list of its instances, whose generators are still each one's own.
    peers = (type(root) for root in roots if hasattr(type(root), "step"))
    stop_at = (*kinds, *arrays, *peers)
    in_code = reachable.used_by(held, stop_at, follows, MOST_OBJECTS)
    found = _generators_among(in_code, kinds)
    if found and lending.borrow is not None:
        callers = filter(_is_callers, filter(reachable.is_definition, held + in_code))
        shared = reachable.used_by(callers, stop_at, follows, MOST_OBJECTS)
        for generator in _generators_among(shared, kinds):
            lending.borrow(generator)
    return _generators_among(held, kinds), found


def _generators_among(objects: list[object], kinds: tuple[type, ...]) -> list[RandomSource]:
    found, with_jax = [], "jax" in sys.modules
    for obj in objects:
        if issubclass(type(obj), kinds):
            found.append(obj)
        elif with_jax:
            found += keys_in(obj)
    return _distinct(without_globals(found))


def without_globals(generators: Iterable[RandomSource]) -> list[RandomSource]:
    seeded_anyway = {*GLOBAL_GENERATORS, *map(id, torch_generators())}
    return [generator for generator in generators if id(generator) not in seeded_anyway]


def _travels_by_value(definition: Definition) -> bool:
    return definition.__module__ == "__main__" or (
        "<" in definition.__qualname__ and imports.is_users(str(definition.__module__))
    )


def _is_callers(definition: Definition) -> bool:
    """Within one process no class is copied, but a script's functions are, with their globals."""
    module = sys.modules.get(definition.__module__)
    return isinstance(definition, type) or definition.__globals__ is getattr(module, "__dict__", {})


def _only_arrays(obj: object) -> bool:
    if isinstance(obj, dict | tuple):
        return all(map(_only_arrays, obj.values() if isinstance(obj, dict) else obj))
    if type(obj) is np.ndarray or obj is None or isinstance(obj, int | float | str):
        return True
    return hasattr(type(obj), "__array__") and not may_be_key(obj, "key")


def _distinct(generators: list[RandomSource]) -> list[RandomSource]:
    return list({_identity(generator): generator for generator in generators}.values())


def _identity(generator: RandomSource) -> object:
    return generator.place if isinstance(generator, JaxKeys) else id(generator)


def _fingerprint(generator: RandomSource) -> bytes | None:
    """Equal for a generator and a copy that a factory has made of it."""
    if isinstance(generator, Space | JaxKeys) or bits_of(generator):  # those bear a mark
        return None
    state = state_of(generator)
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)
