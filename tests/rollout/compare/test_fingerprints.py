import numpy as np
import pytest
from gymnasium import spaces

import mpsampler as mps
from mpsampler.rollout.compare.fingerprints import Fingerprint, FingerprintSum, similarity_maps

TIME = np.arange(256)


def sine(period, steps=256, phase=0.3):
    return np.sin(2 * np.pi * np.arange(steps) / period + phase)


def fingerprint(*episodes, normalize="none", length=256, actions=None, padding="mean"):
    total, spec = FingerprintSum(length, normalize, padding), mps.EnvSpec(*[spaces.Discrete(2)] * 2)
    for seen in episodes:
        nested = isinstance(seen, dict)
        n = len(next(iter(seen.values())) if nested else seen)
        last = {key: value[-1:] for key, value in seen.items()} if nested else seen[-1:]
        taken = np.zeros(n) if actions is None else actions
        kinds = [mps.StepType.MID] * (n - 1) + [mps.StepType.TIMEOUT]
        total.add(mps.EpisodeBatch(spec, {}, seen, last, taken, np.zeros(n), {}, {}, kinds, [n]))
    return total.result()


def spectrum(result, name="observation"):
    return result.magnitudes[result.dimensions.index(name)]


def test_each_sine_peaks_at_its_frequency_with_its_amplitude():
    seen = np.c_[5 + 3 * sine(16) + 0.5 * sine(4), 2 * (-1.0) ** TIME]
    result = fingerprint(seen, actions=7 * sine(32))
    expected = np.zeros((3, 129))
    expected[0, 8], expected[1, [0, 16, 64]], expected[2, 128] = 7, (5, 3, 0.5), 2
    assert result.dimensions == ("action", "observation[0]", "observation[1]")
    np.testing.assert_allclose(result.magnitudes, expected, atol=1e-12)


@pytest.mark.parametrize("length", [32, 33])
def test_magnitudes_match_a_fourier_sum_written_out(length):
    seen = np.random.default_rng(0).normal(size=length)
    turns = np.outer(np.arange(1, 16), np.arange(length)) / length
    expected = 2 * np.abs(np.exp(-2j * np.pi * turns) @ seen) / length
    np.testing.assert_allclose(spectrum(fingerprint(seen, length=length))[1:16], expected)


@pytest.mark.parametrize(("normalize", "mean", "peak"), [("std", 0, 2**0.5), ("range", 0.5, 0.5)])
def test_normalising_removes_units(normalize, mean, peak):
    result = fingerprint(100 + 40 * sine(16, phase=0), normalize=normalize)
    assert spectrum(result)[[0, 16]] == pytest.approx([mean, peak])


@pytest.mark.parametrize("normalize", ["std", "range"])
def test_constant_dimension_is_not_magnified(normalize):
    result = fingerprint(np.full(100, 0.1) + 1e-16 * sine(4, 100), normalize=normalize)
    assert not result.magnitudes.any()


def test_long_episode_is_cut():
    result = fingerprint(np.r_[sine(16), 50 * sine(4)])
    assert spectrum(result)[[16, 64]] == pytest.approx([1, 0])


def test_padding_adds_no_jump_and_keeps_the_power():
    padded = spectrum(fingerprint(1000 + 2 * sine(8, 64)))
    assert padded[1:].argmax() + 1 == 32
    assert np.linalg.norm(padded[1:]) == pytest.approx(2, rel=1e-3)


def test_magnitudes_are_averaged_so_that_opposite_phases_do_not_cancel():
    assert spectrum(fingerprint(sine(16), -3 * sine(16)))[16] == pytest.approx(2)


@pytest.mark.parametrize("period", [2, 2.5, 3, 7.3, 20, 41.5, 70])
@pytest.mark.parametrize("normalize", ["std", "none"])
def test_period_is_found_beside_drift_noise_and_other_units(period, normalize):
    rng = np.random.default_rng(1)
    episodes = [
        np.c_[
            0.01 * (sine(period, n, phase) + 0.2 * rng.normal(size=n)) + np.arange(n),
            1e3 * rng.normal(size=(n, 5)),
            rng.normal(size=n).cumsum(),
        ]
        for n, phase in ((256, 1), (400, 2), (230, 4))
    ]
    assert fingerprint(*episodes, normalize=normalize).period == pytest.approx(period, rel=0.02)


def test_period_is_that_of_the_stronger_motion():
    assert fingerprint(sine(30) + 2 * sine(7)).period == pytest.approx(7, rel=0.01)
    assert fingerprint(2 * sine(30) + sine(7)).period == pytest.approx(30, rel=0.01)
    assert fingerprint(np.sign(sine(24))).period == pytest.approx(24, rel=0.01)
    assert fingerprint(sine(10) + 0.6 * (-1.0) ** TIME).period == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("steps", [1, 5, 20, 256])
@pytest.mark.parametrize("kind", ["still", "ramp", "curve", "noise", "walk", "too slow"])
def test_motion_that_does_not_repeat_has_no_period(kind, steps):
    rng, time = np.random.default_rng(2), np.arange(steps)
    make = {
        "still": lambda: np.ones(steps),
        "ramp": lambda: np.float32(0.1) * time.astype(np.float32),
        "curve": lambda: np.exp(4 * time / steps),
        "noise": lambda: rng.normal(size=(steps, 4)),
        "walk": lambda: rng.normal(size=(steps, 4)).cumsum(axis=0),
        "too slow": lambda: sine(steps / 1.5, steps),
    }[kind]
    assert fingerprint(*(make() for _ in range(10))).period is None


def test_images_are_averaged_in_blocks_and_text_is_left_out_by_name():
    image = np.zeros((16, 64, 63), np.uint8)
    image[::2, :2, :2] = 200
    result = fingerprint({"camera": image, "order": np.array(["go"] * 16, object)}, length=16)
    assert len(result.dimensions) == 1 + 32 * 32
    assert result.dimensions[-1] == "observation['camera'][62:64, 62:63]"
    assert spectrum(result, "observation['camera'][0:2, 0:2]")[8] == pytest.approx(100)
    assert result.left_out == ("observation['order']",)


def test_map_keeps_distances_and_separates_other_dimensions():
    corners = {"a": (0, 0), "b": (3, 0), "c": (0, 4)}
    prints = {
        n: Fingerprint(("x",), np.array([[x, 7, y]]), None, ()) for n, (x, y) in corners.items()
    }
    prints["other"] = prints["a"]._replace(dimensions=("y",))
    family, alone = similarity_maps(prints)
    drawn = np.linalg.norm(family.places[:, None] - family.places, axis=2)
    np.testing.assert_allclose(drawn, [[0, 3, 4], [3, 0, 5], [4, 5, 0]], atol=1e-12)
    assert (family.nearest("c"), family.shown) == (("a", 4), pytest.approx(1))
    assert alone.nearest("other") is None


@pytest.mark.parametrize(
    ("padding", "rest"), [("zeros", [0] * 5), ("last", [2] * 5), ("repeat", [1, 4, 2, 1, 4])]
)
def test_other_paddings_equal_an_episode_that_went_on_so(padding, rest):
    padded = fingerprint(np.array([1.0, 4, 2]), length=8, padding=padding)
    whole = fingerprint(np.array([1.0, 4, 2, *rest]), length=8)
    np.testing.assert_allclose(spectrum(padded), spectrum(whole))
