import numpy as np
import pytest
import redpoll
from hypothesis import given
from hypothesis import strategies as st
from redpoll.partition import dirichlet, iid, shards

LABELS = np.arange(2000) % 10


@given(
    st.lists(st.integers(-3, 3), min_size=20, max_size=90), st.integers(1, 10), st.floats(1e-6, 1e6)
)
def test_every_sample_goes_to_one_client_and_every_client_has_some(labels, clients, alpha):
    for parts in (
        iid(labels, clients),
        dirichlet(labels, clients, alpha, min_size=2),
        shards(labels, clients),
    ):
        assert len(parts) == clients and min(map(len, parts)) >= 2
        assert sorted(np.concatenate(parts)) == list(range(len(labels)))


def test_iid_is_even_and_shards_have_few_labels():
    assert {len(part) for part in iid(2000, 7)} == {285, 286}
    assert {len(set(LABELS[part])) for part in iid(2000, 7)} == {10}
    assert max(len(set(LABELS[part])) for part in shards(LABELS.astype(str), 10, 2)) == 2


@pytest.mark.parametrize("alpha", [0.1, 1, 30])
def test_the_shares_have_the_variance_of_a_dirichlet_distribution(alpha):
    labels = np.arange(500_000) % 500
    shares = [
        np.bincount(labels[part], minlength=500) / 1000 for part in dirichlet(labels, 5, alpha)
    ]
    assert np.var(shares) == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.1)


def test_a_seed_gives_the_same_split_in_every_release():
    labels = LABELS[:12] % 3
    splits = [iid(12, 3, seed=1), dirichlet(labels, 3, seed=1), shards(labels, 3, seed=1)]
    assert [split[0].tolist() for split in splits] == [[3, 6, 8, 11], [5, 9, 10], [1, 9, 10, 11]]
    assert iid(12, 3, seed=2)[0].tolist() != splits[0][0].tolist()


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda: iid(3, 4), "too few"),
        (lambda: iid(3, 0), "at least 1 client"),
        (lambda: dirichlet(LABELS, 2, 0), "alpha"),
        (lambda: shards(np.eye(4), 2), "one label for each sample"),
    ],
)
def test_an_impossible_split(split, message):
    with pytest.raises(redpoll.BadValue, match=message):
        split()
