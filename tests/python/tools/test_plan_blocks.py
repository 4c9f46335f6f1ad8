"""`splitcore plan` with a block mask: its file, its figures and its maps."""

import io
import json
import pickle

import numpy as np
import pytest

import splitcore as sc
from block_masks import as_dense
from reference import visible_pairs
from splitcore._tools.main import main
from splitcore._tools.plan import attention as plan_attention
from splitcore._tools.plan import kept_blocks
from splitcore._tools.plan.input import read_request

BLOCKS = np.random.default_rng(0).random((4, 5, 3)) < 0.5
PROBLEM = {"q_lens": [300], "kv_lens": [300], "q_heads": 4, "kv_heads": 2}
SIZES = "--q-lens 300 --q-heads 4 --kv-heads 2 --cores 3"
FLAGS = f"{SIZES} --blocks blocks.npy --block-size 64,128"


@pytest.fixture(autouse=True)
def _in_a_folder_with_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("blocks.npy", BLOCKS)


@pytest.fixture
def shown(capsys):
    """A function that runs the command and returns its JSON, or else its error."""

    def shown(flags):
        status = main(["plan", *flags.split(), "--json"])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return shown


def test_json_holds_the_librarys_own_plan(shown):
    mask = sc.Mask(blocks=BLOCKS, block_size=(64, 128))
    plan = sc.plan(**PROBLEM, head_dim=128, mask=mask, workers=3)
    assert shown(FLAGS)["plans"][0]["workers"] == plan.to_dict()["workers"]


@pytest.mark.parametrize(
    "array",
    [np.asfortranarray(BLOCKS), BLOCKS.astype(">i4"), BLOCKS.astype("u1"), BLOCKS[None]],
    ids=["fortran", "byte-swapped", "bytes", "four axes"],
)
def test_other_forms_of_the_array_give_the_same_plan(shown, array):
    expected = shown(FLAGS)
    np.save("blocks.npy", array)
    assert shown(FLAGS) == expected


def test_a_problem_files_path_is_relative_to_it_and_a_flags_is_not(shown, tmp_path):
    (tmp_path / "sub").mkdir()
    np.save("sub/blocks.npy", ~BLOCKS)
    mask = {"blocks": "blocks.npy", "block_size": [64, 128]}
    (tmp_path / "sub/p.json").write_text(json.dumps(PROBLEM | {"mask": mask, "cores": 3}))
    assert shown("sub/p.json")["density"] == pytest.approx(1 - shown(FLAGS)["density"])
    assert shown("sub/p.json --blocks blocks.npy")["plans"] == shown(FLAGS)["plans"]


def test_its_own_json_can_be_read_back_from_another_folder(shown, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/saved.json").write_text(json.dumps(shown(FLAGS)))
    assert shown("sub/saved.json")["plans"] == shown(FLAGS)["plans"]


def test_a_saved_plan_needs_its_blocks_again(shown, tmp_path):
    plan = sc.plan(**PROBLEM, head_dim=128, mask=sc.Mask(blocks=BLOCKS, block_size=(64, 128)))
    (tmp_path / "saved.json").write_text(json.dumps(plan.to_dict()))
    assert "block_size is given without blocks; expected --blocks" in shown("saved.json")
    assert shown("saved.json --blocks blocks.npy --cores 3")["plans"] == shown(FLAGS)["plans"]


@pytest.mark.parametrize(
    ("array", "flags", "message"),
    [
        (BLOCKS.astype(object), FLAGS, "blocks.npy cannot be read"),
        (BLOCKS.astype("f4"), FLAGS, "has dtype float32; expected booleans"),
        (BLOCKS * 7, FLAGS, "holds 7; expected booleans, or integers that are 0 or 1"),
        (BLOCKS[:, :4], FLAGS, "expected it to broadcast to"),
        (BLOCKS[:0], FLAGS, "expected it to broadcast to"),
        (BLOCKS, f"{FLAGS} --blocks absent.npy", "No such file or directory: 'absent.npy'"),
        (BLOCKS, f"{FLAGS} --block-size 0", "expected 1 or more"),
        (BLOCKS, f"{FLAGS} --block-size 1,2,3", "expected one integer, or a pair"),
        (BLOCKS, f"{FLAGS} --machine ascend", "Ascend's planner has no such mask"),
        (BLOCKS, f"{SIZES} --blocks blocks.npy", "expected --block-size"),
    ],
)
def test_bad_blocks_are_named(shown, array, flags, message):
    np.save("blocks.npy", array)
    assert message in shown(flags)


def test_a_damaged_file_or_a_pickle_is_refused(shown, tmp_path):
    file = tmp_path / "blocks.npy"
    whole = file.read_bytes()
    for data in (b"", whole[:40], whole[:-1], whole.replace(b")", b" "), pickle.dumps(BLOCKS)):
        file.write_bytes(data)
        assert "expected a whole .npy file" in shown(FLAGS)


def test_a_block_size_that_may_have_a_thousands_separator_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["plan", *FLAGS.split(), "--block-size", "1,024"])
    assert "1,024 is ambiguous; expected 1024 or 1,24" in capsys.readouterr().err


def test_a_problem_file_may_follow_the_block_size(shown, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(PROBLEM | {"cores": 3}))
    assert shown("--blocks blocks.npy --block-size 64,128 p.json")["plans"] == shown(FLAGS)["plans"]


def test_a_file_of_the_wrong_kind_is_named(shown):
    np.savez("blocks.npz", BLOCKS)
    assert "blocks.npz is an .npz archive" in shown(f"{FLAGS} --blocks blocks.npz")
    assert "or --blocks blocks.npy" in shown("blocks.npy")


def test_the_heading_and_the_json_say_when_blocks_are_to_spare(capsys, shown):
    for size, rows in (("64,128", 5), ("128", 3)):
        assert main(["plan", *FLAGS.split(), "--block-size", size]) == 0
        assert ("a corner of the file's 5 x 3" in capsys.readouterr().out) == (rows < 5)
        result = shown(f"{FLAGS} --block-size {size}")
        assert (result["grid"], result["spare_blocks"]) == ([rows, 3], [5 - rows, 0])


def random_report(seed):
    """A report on a small random problem, and what its whole mask and its blocks alone show.

    Both are boolean [q_heads, queries, keys] for each sequence.
    """
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    q_lens, kv_lens, shared = [pick(1, 40, 70), pick(0, 1, 33)], [90, pick(0, 50)], pick(0, 0, 9)
    size = [pick(1, 7, 16, 32, 2**63 - 1) for _ in range(2)]
    shape = (2, pick(2, 4), -(-max(q_lens) // size[0]) + pick(0, 1), -(-(shared + 90) // size[1]))
    blocks = rng.random([pick(length, length, length, 1) for length in shape]) < 0.5
    np.save("blocks.npy", blocks)
    band = {"left": pick(None, None, 20, [3, 40]), "right": pick(None, 0, -2)}
    band |= {"prefix": pick(0, 5), "offset": pick(0, -9), "align": pick("top_left", "bottom_right")}
    flags = {"q_lens": q_lens, "kv_lens": kv_lens, "q_heads": 4, "kv_heads": 2, "head_dim": 1024}
    flags |= {"shared_prefix_len": shared, "machine": pick("cpu", "h100"), "cores": 9}
    flags |= {"blocks": "blocks.npy", "block_size": size, **band}
    report = plan_attention.report(read_request(None, flags), ["splitcore"])
    mask = as_dense(sc.Mask(**band, blocks=blocks, block_size=size), 4, max(q_lens), shared + 90)
    keep = np.broadcast_to(mask.keep, (2, *mask.keep.shape[1:]))
    visible = [
        visible_pairs(mask, index, q, shared + k)[0] & keep[index, :, :q, : shared + k]
        for index, (q, k) in enumerate(zip(q_lens, kv_lens, strict=True))
    ]
    return report, visible, keep


@pytest.mark.parametrize("seed", range(40))
def test_figures_and_images_agree_with_the_dense_mask(seed, monkeypatch):
    monkeypatch.setattr(kept_blocks, "_MOST_ELEMENTS", 64)  # Makes the counts go in pieces.
    report, visible, keep = random_report(seed)
    (plan,) = report.plans
    assert report.details["visible_pairs"] == sum(each.sum() for each in visible)

    cores, split_rows = [np.full(each.shape, -1) for each in visible], set()
    for core, worker in enumerate(plan.details["workers"]):
        tiles = 0
        for item in worker["items"]:
            sequence, rows = item["sequence"], np.arange(*item["rows"], item.get("row_step", 1))
            heads, queries = 2 * np.arange(*item["kv_heads"])[:, None] + rows % 2, rows // 2
            cores[sequence][heads, queries, slice(*item["keys"])] = core
            kept, step = keep[sequence][heads, queries].any(axis=(0, 1)), item["tile_keys"]
            for first, end in kept_blocks.key_ranges(item):
                tiles += sum(kept[key:end][:step].any() for key in range(first, end, step))
            if item["split"]:
                split_rows |= {(sequence, *row) for row in np.broadcast(heads, queries)}
        assert plan.core_facts[core]["tiles"] == tiles
    assert plan.facts["split rows"] == len(split_rows)

    # These problems are small enough for a pixel to be one pair, unless a head is drawn thin.
    images = [image for _, image in plan.make_picture().images]
    drawn = [index for index, each in enumerate(visible) if each.shape[1]]
    heads = range(0, 4, 4 * len(drawn) // len(images))
    for image, (index, head) in zip(images, [(i, h) for i in drawn for h in heads], strict=True):
        if image.cores.shape == (seen := visible[index][head]).shape:
            assert (image.visible == seen).all()
            assert (image.cores == np.where(seen, cores[index][head], -1)).all()


def test_a_large_mask_makes_a_small_image_of_the_same_density():
    blocks = np.random.default_rng(0).random((1024, 1024)) < 0.1
    np.save("blocks.npy", blocks)
    flags = {"q_lens": [131072], "q_heads": 1, "blocks": "blocks.npy", "block_size": 128}
    report = plan_attention.report(read_request(None, flags), ["splitcore"])
    ((_, image),) = report.plans[0].make_picture().images
    assert report.details["density"] == blocks.mean()
    assert image.visible.size < 480 * 800
    assert image.visible.mean() == pytest.approx(blocks.mean(), rel=0.01)


def plan_of_all_blocks(partitioner="splitcore", **flags):
    np.save("blocks.npy", np.ones((1, 1), bool))
    request = read_request(None, {"blocks": "blocks.npy", "block_size": 64, "q_heads": 1} | flags)
    return plan_attention.report(request, [partitioner]).plans[0]


def test_cores_that_share_pixels_are_painted_in_proportion():
    plan = plan_of_all_blocks("folded", q_lens=[131072], q_heads=8, block_size=128, cores=4)
    cores = np.concatenate([image.cores.ravel() for _, image in plan.make_picture().images])
    assert np.bincount(cores) / cores.size == pytest.approx([0.25] * 4, abs=0.04)


def test_the_terminal_shows_a_narrow_band_as_an_unbroken_diagonal():
    (image,) = (
        plan_of_all_blocks(q_lens=[4096], left=16, right=0, block_size=1024).make_map().values()
    )
    assert len(image.visible) == 16
    assert image.visible.any(axis=0).all()


def test_a_decode_takes_only_one_of_the_terminals_lines():
    images = plan_of_all_blocks(q_lens=[1, 4096], kv_lens=[4096, 4096]).make_map()
    heights = {caption: len(image.cores) for caption, image in images.items()}
    assert heights == {"seq 0, KV head 0": 1, "seq 1, KV head 0": 13}


def test_the_picture_prefers_a_layout_in_which_every_head_fits():
    picture = plan_of_all_blocks(q_lens=[1] * 32, kv_lens=[16384] * 32, q_heads=8).make_picture()
    assert len(picture.images) == 32 * 8
    assert list(picture.y_labels.values())[-1] == "seq 31, heads 4-7"


def test_a_single_sequence_is_not_named():
    plan = plan_of_all_blocks(q_lens=[64])
    assert list(plan.make_picture().y_labels.values()) == ["head 0"]
    assert list(plan.make_map()) == ["KV head 0"]


def test_only_sparse_pixels_are_pale_and_the_caption_gives_the_scale(shown, tmp_path):
    pytest.importorskip("matplotlib")
    from splitcore._tools.plan.picture import _colours

    assert _colours(132, allow_pale=False).min(axis=1).max() < 0.5
    shown(f"{FLAGS} --plot plan.svg")
    assert "are visible; half strength: 25%" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(("encoding", "kept"), [("utf-8", "█"), ("ascii", "#")])
def test_the_terminal_leaves_hidden_blocks_blank(monkeypatch, encoding, kept):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), encoding))
    np.save("blocks.npy", np.eye(2, dtype=bool))
    flags = "--q-lens 2 --q-heads 1 --blocks blocks.npy --block-size 1"
    assert main(["plan", *flags.split()]) == 0
    output.seek(0)
    lines = output.read().splitlines()
    assert [line[-4:] for line in lines if line.endswith("|")] == [f"|{kept} |", f"| {kept}|"]


@pytest.mark.parametrize("density", [0, 0.25])
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_the_picture_is_coloured_only_where_blocks_are_kept(shown, density):
    image = pytest.importorskip("matplotlib.image")
    np.save("blocks.npy", np.random.default_rng(0).random((4, 19, 19)) < density)
    shown(f"{FLAGS} --block-size 16 --kv-lens 300 0 --q-lens 300 1 --plot plan.png")
    heads = image.imread("plan.png")[120:500, 100:850, :3]
    assert (np.ptp(heads, axis=-1) > 0.1).mean() == pytest.approx(0.9 * density, abs=0.05)
