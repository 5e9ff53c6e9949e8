"""Calling a filter on raw observations, in every form that their space allows."""

import numpy as np
import pytest

from mpsampler import MeanStdFilter
from mpsampler.policies.filters import Moments, merged

MOMENTS = Moments.of(np.array([[8.0], [12.0]]))
FILTER = merged(MeanStdFilter(), [{("pair", 0): MOMENTS, ("pair", 1): MOMENTS}])


@pytest.mark.parametrize("form", [tuple, list, np.array])
def test_a_tuple_may_come_as_a_list_or_an_array(form):
    result = FILTER({"pair": form([[14.0], [8.0]]), "other": [1, 2]})
    assert type(result["pair"]) is tuple and result["other"] == [1, 2]
    np.testing.assert_allclose(result["pair"], [[2], [-1]])


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(2), r"observation must have the parts \['pair'\]"),
        ({"pair": ([1.0],)}, r"observation\['pair'\] must have the parts \[0, 1\]"),
        ({"pair": ([1.0], [1.0, 2.0])}, r"\['pair'\]\[1\] has shape \(2,\), not \(1,\)"),
    ],
)
def test_what_it_cannot_normalise_is_refused(observation, message):
    with pytest.raises(ValueError, match=message):
        FILTER(observation)
