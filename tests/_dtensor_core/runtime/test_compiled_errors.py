"""Bad input to compiled code is an error, on any number of threads."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, randn

import shardfn as sf
from shardfn import P
from shardfn._dtensor_core.host.parallel_errors import with_errors_kept

KERNEL = """\
    #pragma omp parallel num_threads(2)
    {
        #pragma omp for collapse(2)
        for(int64_t x0=0; x0<8; x0+=1)
        {
            for(int64_t x1=0; x1<8; x1+=1)
            {
                CHECK;
            }
        }
    }
"""


def test_only_a_kernel_that_may_throw_is_changed_and_collapsed_loops_stay_nested():
    assert with_errors_kept(KERNEL) == KERNEL
    before, within = with_errors_kept(KERNEL.replace("CHECK", "TORCH_CHECK(x1)")).split("x1+=1)")
    assert "try" not in before
    assert within.index("try") < within.index("TORCH_CHECK") < within.index("catch") < within.index("rethrow")


def step(table, ids):
    rows = F.embedding(ids, table)
    table.add_(rows.mean(0))
    return rows.sin()


def in_a_loop(table, ids):
    return sf.fori_loop(0, 3, lambda _, h: (h + table.index_select(0, ids)).sin(), table.new_zeros(len(ids), 64))


def scattered(table, ids):
    return table.index_add(0, ids, table.new_ones(len(ids), 64)).scatter_add(0, ids[None], table.new_ones(1, 1) * ids)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "count"), [(step, 4096), (in_a_loop, 4096), (scattered, 64)])
@pytest.mark.usefixtures("two_threads")
def test_an_index_out_of_range_raises_and_changes_nothing(fn, count):
    table, ids = randn(50, 64), torch.arange(count) % 50
    with sf.make_mesh(1, "x"):
        compiled, own = sf.shard(fn, compile=True, fullgraph=True), sf.device_put(table.clone(), P())
        for bad in (50, -1):
            with pytest.raises(RuntimeError, match="index out of bounds"):
                compiled(own, ids.index_fill(0, torch.tensor(count - 9), bad))
            assert_same(own, table)
        assert_same(compiled(own, ids), fn(table, ids))
