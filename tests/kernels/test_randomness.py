import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloom.kernels.randomness import draws, permute
from tests import naive

keys = st.integers(-(2**63), 2**63 - 1)


def test_draws_are_splitmix64():
    assert draws(0, np.arange(2)).view(np.uint64).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(keys, st.integers(1, 2**50), st.data())
def test_permutations_match_the_naive_network(key, size, data):
    place = data.draw(st.integers(0, size - 1))
    assert permute(key, np.array([place]), size)[0] == naive.permute(key, place, size)


@pytest.mark.parametrize("bits", range(1, 21))
def test_sizes_around_a_power_of_two_are_true_permutations_whose_low_bits_mix(bits):
    for size in (2**bits - 1, 2**bits, 2**bits + 1):
        places = np.arange(size)
        values = permute(bits, places, size)
        assert np.array_equal(np.sort(values), places)
        if size > 1000:
            for before in (places[1:], values[:-1]):
                cells = np.bincount(before % 4 * 4 + values[1:] % 4, minlength=16)
                assert ((cells - size / 16) ** 2 / (size / 16)).sum() < 45  # chi-squared, far in its tail


def test_every_order_of_a_few_rows_is_equally_likely():
    orders = permute(np.repeat(draws(1, np.arange(24_000)), 4), np.tile(np.arange(4), 24_000), 4).reshape(-1, 4)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 1000) ** 2 / 1000).sum() < 60
