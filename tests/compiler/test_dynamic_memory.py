"""Dynamic indexing, `pack` and tables, both with SIMD lanes and with the single lane of a GPU thread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.scipy.ndimage import map_coordinates

from mjx_rwtq.compiler import Kernel, pack, tabulate
from support import patch_lanes


def assert_kernel_equals_jax(function, lanes, *batches):
    with patch_lanes(lanes):
        kernel = Kernel(function, *(batch[0] for batch in batches), platform="cpu")
    expected = jax.jit(lambda *batches: lax.map(lambda row: function(*row), batches))(*batches)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(kernel)(*batches), expected)


def sample_integers(*shape, low=-9, high=10):
    return np.random.default_rng(shape).integers(low, high, shape, np.int32)


@pytest.mark.parametrize("lanes", ["one", "all"])
def test_dynamic_index_reads_constant_and_computed_arrays(lanes):
    constant = jnp.array(sample_integers(40, 3), jnp.float32)

    def read_arrays(values, index):
        total = lax.fori_loop(0, index, lambda k, total: total + constant[k, 0] * values[k], 0.0)
        return (
            constant[index],
            values[index],
            (values > 0)[index],
            lax.dynamic_slice(values, [index], [3]),
            total,
        )

    assert_kernel_equals_jax(
        read_arrays, lanes, sample_integers(37, 40), sample_integers(37, low=-3, high=44)
    )


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sampled_from(["one", "all"]), st.integers(1, 12), st.integers(1, 3), st.integers(-10, 9), st.booleans()
)
def test_pack_keeps_selected_rows_in_order(lanes, length, rows_per_index, threshold, is_in_loop):
    capacity = length * (rows_per_index + 1)

    def pack_rows(values, count):
        def multiple_rows(k):
            rows = values[k] + jnp.arange(rows_per_index)
            return rows > threshold, {"value": rows, "vector": jnp.zeros((rows_per_index, 2)).at[:, 1].set(k)}

        def single_row(k):
            return (values[k] % 2 == 0)[None], {"value": -values[k][None], "vector": jnp.array([[0.0, 7.0]])}

        row_count, rows = pack(capacity, (count, multiple_rows), (length, single_row))
        derived = tabulate(capacity, row_count, lambda k: 2 * rows["value"][k] + rows["vector"][k].sum())
        is_valid = jnp.arange(capacity) < row_count
        return row_count, jnp.where(is_valid, derived, 0), jnp.where(is_valid[:, None], rows["vector"], 0)

    def pack_in_loop(values, count):
        return lax.fori_loop(
            0, count % 3, lambda k, _: pack_rows(values + k, count), pack_rows(values, count)
        )

    counts = sample_integers(21, low=0, high=length + 1)
    assert_kernel_equals_jax(
        pack_in_loop if is_in_loop else pack_rows, lanes, sample_integers(21, length), counts
    )


def test_pack_runs_under_xla():
    values = jnp.array([3, -1, 4, -1, 5])
    count, rows = jax.jit(lambda n: pack(4, (n, lambda k: (values[k, None] > 0, values[k, None]))))(4)
    assert rows[:count].tolist() == [3, 4]


def test_single_lane_remainder_is_exact():
    x = np.float32([1.0, -1.0, 1e8, 3e38, 5.0, 1e-3, np.inf, 2.0])
    y = np.float32([0.1, 0.1, 6.2831855, 1e-20, np.inf, 7.0, 1.0, 0.0])
    with patch_lanes("one"), np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(Kernel(lax.rem, x[0], y[0], platform="cpu")(x, y), np.fmod(x, y))


POSITIONS = np.random.default_rng(0).uniform(-0.1, 1.1, (21, 2)).astype(np.float32)


def make_grid(size, seed=0):
    return np.random.default_rng(seed).uniform(size=(size, size)).astype(np.float32)


def get_cell_index(table, position):
    return tuple((position * len(table)).astype(int))


READS = {
    "index": lambda table, x: jnp.asarray(table)[get_cell_index(table, x)],
    "transformed": lambda table, x: (
        (2 * jnp.asarray(table).ravel() + 1).reshape(table.shape).T[get_cell_index(table, x)]
    ),
    "window": lambda table, x: lax.dynamic_slice(table, get_cell_index(table, x), (2, 3)),
    "filled": lambda table, x: (
        jnp.asarray(table).at[get_cell_index(table, x)].get(mode="fill", fill_value=-1)
    ),
    "bytes": lambda table, x: jnp.asarray((255 * table).astype(np.uint8))[get_cell_index(table, x)],
    "two tables": lambda table, x: (
        jnp.asarray(table > 0.5)[get_cell_index(table, x)] * jnp.asarray(-table)[get_cell_index(table, x)]
    ),
    "scan": lambda table, x: map_coordinates(table, list(len(table) * x[:, None] + jnp.arange(9.0)), 1),
    "in a loop": lambda table, x: lax.fori_loop(
        0, 5, lambda _, y: jnp.stack([y[1], jnp.asarray(table)[get_cell_index(table, y)]]), x
    ),
    "in a branch": lambda table, x: lax.cond(
        x[0] < 0.5, lambda t: t[get_cell_index(table, x)], lambda t: t[3, 4] + t.max(), jnp.asarray(table)
    ),
}


@pytest.mark.parametrize("read_fn", READS.values(), ids=READS)
@pytest.mark.parametrize(("size", "lanes"), [(20, "all"), (1024, "all"), (100, "one")])
def test_table_read_matches_jax(read_fn, size, lanes):
    table = make_grid(size)
    with patch_lanes(lanes):
        kernel = Kernel(lambda x: read_fn(table, x), POSITIONS[0], platform="cpu")
    expected = jax.jit(jax.vmap(read_fn, (None, 0)))(table, POSITIONS)
    np.testing.assert_allclose(kernel(POSITIONS), expected, atol=2e-4)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_code_size_is_independent_of_table_size(platform):
    small, large = (
        Kernel(
            lambda x, t=table: READS["transformed"](t, x),
            POSITIONS[0],
            platform=platform,
            max_statements=1000,
        )
        for table in (make_grid(100), make_grid(1500))
    )
    assert len(large.code) < 1.1 * len(small.code) and large.tables.size > 1500**2


def test_cache_distinguishes_table_contents(tmp_path):
    for seed in 0, 1, 0:
        table = make_grid(100, seed)
        kernel = Kernel(
            lambda x, t=table: READS["index"](t, x), POSITIONS[0], platform="cpu", cache_directory=tmp_path
        )
        assert kernel(np.zeros((1, 2), np.float32)) == table[0, 0]


def test_table_is_scalarized_for_dynamic_arithmetic():
    weights = make_grid(70)

    def multiply_table(x):
        return lax.scan(lambda total, row: (total + row @ jnp.resize(x, 70), None), 0.0, weights)[0] + (
            weights @ jnp.resize(x, 70)
        )

    actual = Kernel(multiply_table, POSITIONS[0], platform="cpu")(POSITIONS)
    np.testing.assert_allclose(actual, jax.jit(jax.vmap(multiply_table))(POSITIONS), rtol=1e-4, atol=1e-3)
