"""The block-sparse rows of `splitcore bench`, on small shapes. Nothing here is compiled."""

from dataclasses import replace

import numpy as np
import pytest

import splitcore as sc
from splitcore._bench import block_workloads, flex_peer
from splitcore._bench.block_masks import BlockMasks
from splitcore._bench.peak_memory import extra_bytes
from splitcore._bench.shapes import Shape
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._tools.bench import measure_and_print

SHAPE = Shape([320], [320], 4, 2, 32)


@pytest.mark.parametrize("shape", [SHAPE, replace(SHAPE, q_lens=[1], dtype="bfloat16")])
def test_random_blocks_pass_their_check_and_count_a_tenth_of_the_work(shape):
    race = block_workloads.random_blocks(shape, 16)  # This raises if a result is wrong.
    assert race.operations == pytest.approx(0.1 * shape.operations())


def test_a_runs_masks_share_no_block():
    assert (np.sum(BlockMasks.random(SHAPE, 16, 10, 4).arrays, axis=0) == 1).all()


def test_a_result_for_other_blocks_is_refused():
    blocks, data = BlockMasks.random(SHAPE, 16, 10, 4), SHAPE.make_data()[0]
    with pytest.raises(RuntimeError, match="peer is wrong"):
        SHAPE.check("peer", data, sc.attention(*data, mask=blocks.masks()[1]), blocks.hiding())


def test_a_selection_that_keeps_too_little_is_refused(monkeypatch):
    assert list(block_workloads.selection(SHAPE, 16).runs) == [OURS, "dense"]
    select = sc.select_blocks
    monkeypatch.setattr(sc, "select_blocks", lambda *x, **options: select(*x, **options, top_k=9))
    with pytest.raises(RuntimeError, match="miss the mass"):
        block_workloads.selection(SHAPE, 16)


def test_the_training_row_passes_the_check_of_its_gradients():
    assert list(block_workloads.training(SHAPE, 16).runs) == [OURS, "dense"]


def test_flex_attention_gets_the_same_blocks_and_all_as_full():
    blocks = BlockMasks.random(SHAPE, 16, 10, 4).arrays[0]
    block_mask = flex_peer.of_full_blocks(blocks, 16)
    assert (block_mask.to_dense()[0].numpy() == blocks).all()
    assert not block_mask.kv_num_blocks.any()


def test_causal_documents_pass_their_check():
    race = block_workloads.causal_documents(replace(SHAPE, kv_heads=4), (200, 7, 113))
    assert list(race.runs) == [OURS]


def test_uneven_rows_and_planning_give_their_figures():
    (balance,) = block_workloads.uneven_blocks(SHAPE, 16).measure_figures().values()
    assert balance >= 1
    assert all(
        size < 100 for size in block_workloads.planning(SHAPE, 16, 10).measure_figures().values()
    )


def test_peak_memory_counts_what_a_call_frees_but_not_its_result():
    size = extra_bytes(lambda: np.ones(48 << 20, np.uint8)[: 16 << 20].copy())
    if size is None:
        pytest.skip("the peak cannot be reset on this system")
    assert size == pytest.approx(48 << 20, rel=0.15)


def test_figures_are_printed(capsys, monkeypatch):
    monkeypatch.setattr("splitcore._bench.timing.COLD_BYTES", 1 << 20)
    monkeypatch.setattr("splitcore._bench.timing.ROUND_SECONDS", 0.01)
    runs = {OURS: lambda: sum(range(999)), "call": lambda: sum(range(9999))}
    race = Race(runs, ("call",), measure_figures=lambda: {"balance": 1.25}, prepares_call=True)
    (row,) = measure_and_print([Workload("row", "", lambda: race)], 1, as_json=False)
    assert row["figures"] == {"% of the call": pytest.approx(100 / row["ratio"]), "balance": 1.25}
    assert "balance: 1.25" in capsys.readouterr().out
