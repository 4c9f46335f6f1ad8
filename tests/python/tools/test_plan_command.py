"""`splitcore plan`, as users run it."""

import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import splitcore as sc
from ascend_reference import load_cases
from repository import ROOT
from splitcore._tools.main import main
from splitcore._tools.plan import attention as plan_attention
from splitcore._tools.plan import command
from splitcore._tools.plan.input import read_request
from splitcore.compat import ascend

FLAGS = "--q-lens 700 1 --kv-lens 700 5000 --q-heads 8 --kv-heads 2 --causal --cores 5"
PROBLEM = {"q_lens": [700, 1], "kv_lens": [700, 5000], "q_heads": 8, "kv_heads": 2}
FILE = PROBLEM | {"mask": {"right": 0}, "cores": 5}
SPLIT = "--shape 4096 6144 --sizes 4096 1024 -1 --axis -1 --dtype bfloat16"


@pytest.fixture
def run(capsys, tmp_path):
    """A function that runs the command and returns its output, or its error if `status` is 1.

    An argument that is a dict or bytes is written to a file, whose path is passed instead.
    """

    def run(*arguments, status=0):
        words = []
        for argument in arguments:
            if isinstance(argument, dict):
                argument = json.dumps(argument).encode()
            if isinstance(argument, bytes):
                (tmp_path / "problem.json").write_bytes(argument)
                argument = tmp_path / "problem.json"
            words += [str(argument)] if isinstance(argument, Path) else shlex.split(argument)
        assert main(["plan", *words]) == status
        output = capsys.readouterr()
        assert not (output.out if status else output.err)
        return output.err if status else output.out

    return run


@pytest.fixture
def plans(run):
    return lambda *arguments: json.loads(run(*arguments, "--json"))["plans"]


def test_json_holds_the_librarys_own_plan(run):
    document = json.loads(run(FLAGS, "--json"))
    plan = sc.plan(**PROBLEM, head_dim=128, mask=sc.Mask.causal(), workers=5)
    (shown,) = document["plans"]
    assert document["version"] == 1
    assert document["problem"] == plan.to_dict()["problem"]
    assert (shown["shares"], shown["workers"]) == (plan.worker_costs, plan.to_dict()["workers"])
    assert shown["balance"] == max(plan.worker_costs) * 5 / sum(plan.worker_costs)


def test_text_gives_shares_split_rows_merges_and_balance(run):
    # Ten tiles of 16 rows by 64 keys, each costing 16, on four cores.
    text = run("--q-lens 16 --kv-lens 640 --q-heads 1 --machine ascend --cores 4 --tile-keys 64")
    lines = [line.split() for line in re.sub("[^ -~\n]", "", text).splitlines()]
    assert "not compared with a device" in text
    for core, tiles in enumerate([3, 2, 3, 2]):
        assert [str(core), str(tiles), "16", str(16 * tiles), f"{10 * tiles}.0%"] in lines
    assert ["0", "0", "0", "0-15", "4", "0-3"] in lines
    assert ["Ascend's", "4", "16", "1", "48", "1.200"] in lines


@pytest.mark.parametrize("machine", ["cpu", "ascend", "h100"])
def test_compare_shows_four_partitioners(run, plans, machine):
    flags = f"{FLAGS} --machine {machine} --compare"
    largest = {plan["partitioner"]: plan["largest_share"] for plan in plans(flags)}
    assert list(largest) == ["heads", "folded", "ascend", "splitcore"]
    assert largest["splitcore"] < largest["heads"]
    if machine != "cpu":  # The CPU's tiles and costs depend on the machine that runs the test.
        assert largest["splitcore"] <= largest["ascend"] < largest["heads"]
    text = run(flags)
    assert all(str(share) in text for share in largest.values())
    assert ("published peak figures, not measured" in text) == (machine == "h100")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_plan(plans, encoding):
    text = json.dumps(FILE | {"title": "Größe"}, indent=2, ensure_ascii=False)
    assert plans(text.replace("\n", "\r\n").encode(encoding)) == plans(FLAGS)


@pytest.mark.parametrize(
    ("name", "size"),
    [("f16", 2), ("bf16", 2), ("fp32", 4), ("i8", 1), ("u8", 1), ("i16", 2), ("complex128", 16)],
)
def test_short_dtype_names_count_bits(plans, name, size):
    for split in (
        [f"--shape 4 6 --pieces 2 --dtype {name}"],
        [{"shape": [4, 6], "pieces": 2, "dtype": name}],
    ):
        assert sum(plans(*split)[0]["shares"]) == 24 * size


def test_attention_takes_short_dtype_names(run):
    assert json.loads(run(FLAGS, "--dtype f16 --json"))["problem"]["dtype"] == "float16"


@pytest.mark.parametrize("name", ["f8", "f4", "i4", "int4", "float", "int", "b", "U4", "O", 16])
@pytest.mark.parametrize("problem", [FILE, {"shape": [4], "pieces": 2}])
def test_a_dtype_name_that_could_be_misread_is_refused(run, problem, name):
    assert "expected one of bool, int8" in run(problem | {"dtype": name}, status=1)


@pytest.mark.parametrize("form", [r"\1.0", r"\1e0", r"\1.00E+0"])
@pytest.mark.parametrize(
    "problem",
    [
        FILE | {"version": 1, "head_dim": 64, "v_dim": 32, "shared_prefix_len": 9, "batch": 2},
        FILE | {"mask": {"left": [9, 99], "right": 1, "offset": -2, "prefix": 3}},
        {"batch": 2, "kv_heads": 1, "q_len": 9, "kv_len": 900, "group_size": 2, "tile_keys": 64},
        {"shape": [8, 6], "sizes": [2, -1], "axis": -1, "element_bytes": 2, "buffer_bytes": 65536},
    ],
)
def test_a_file_may_write_any_integer_as_a_float(plans, problem, form):
    assert plans(re.sub(r"(\d+)", form, json.dumps(problem)).encode()) == plans(problem)


def test_flags_may_write_any_integer_as_a_float(run, plans):
    for flags in (FLAGS, SPLIT):
        assert plans(re.sub(r"( -?\d+)", r"\1.0", flags)) == plans(flags)
    assert plans(FLAGS, "--kv-lens 1e5 1.5e3") == plans(FLAGS, "--kv-lens 100000 1500")
    shown = json.loads(run("--shape 9007199254740993.0 --pieces 1 --dtype i8 --json"))
    assert shown["problem"]["shape"] == [2**53 + 1]  # No float64 holds this number.


@pytest.mark.parametrize("text", ["20.5", "true", "NaN", "Infinity", "1e-1", "1e999999999"])
def test_a_length_that_is_not_whole_is_refused(run, capsys, text):
    file = f'{{"q_lens": [{text}], "q_heads": 1}}'.encode()
    assert re.search("q_lens is .*; expected an integer", run(file, status=1))
    with pytest.raises(SystemExit):
        main(["plan", "--q-heads", "1", "--q-lens", text])
    assert f"--q-lens: '{text}' is not a whole number" in capsys.readouterr().err


def test_a_flag_that_may_have_a_thousands_separator_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--q-heads", "1", "--q-lens", "4.000"])
    assert "4.000 is ambiguous; expected 4 or 4000" in capsys.readouterr().err


def test_flags_override_the_file(plans):
    assert plans(FILE, "--left 99 --cores 3") == plans(FLAGS, "--left 99 --cores 3")
    on_ascend = FILE | {"tile_rows": 64}
    assert plans(on_ascend) == plans(FLAGS, "--machine ascend --tile-rows 64")
    assert plans(on_ascend, "--machine h100") == plans(FLAGS, "--machine h100 --cores 132")


def test_one_length_serves_every_sequence(plans):
    assert plans("--q-lens 9 --batch 3 --q-heads 2") == plans(
        "--q-lens 9 9 9 --kv-lens 9 9 9 --q-heads 2 --kv-heads 2"
    )


@pytest.mark.parametrize("flags", [FLAGS, f"{FLAGS} --machine ascend --tile-keys 96", SPLIT])
def test_its_own_json_can_be_read_back(run, plans, flags):
    assert plans(run(flags, "--json").encode()) == plans(flags)


def test_a_saved_plan_can_be_read(plans):
    plan = sc.plan(**PROBLEM, head_dim=64, mask=sc.Mask([9, 99], 0), kv_format="int8", workers=3)
    assert plans(plan.to_dict(), "--cores 3")[0]["shares"] == plan.worker_costs


def test_ascends_own_input_can_be_read(plans):
    for case in load_cases("planner")[::10]:
        (plan,) = plans(case)
        assert plan["largest_share"] == case["expected"]["max_cost"]
        assert len(plan["merges"]) == len(case["expected"]["reductions"])


def test_ascends_input_may_leave_out_all_that_has_a_default(plans):
    fields = {"cores": 4, "batch": 2, "kv_heads": 1, "q_lens": [900], "kv_lens": [900, 70]}
    (plan,) = plans(fields)
    assert (plan["unit"], plan["largest_share"]) == ("units", ascend.plan(**fields)["max_cost"])


def test_a_flag_keeps_its_meaning_over_a_file(plans):
    totals = {"batch": 2, "kv_heads": 1, "q_lens": [3, 9], "kv_lens": [900], "q_cumulative": True}
    assert plans(totals, "--q-lens 200 300") == plans(totals | {"q_lens": [200, 500]})
    split = {"shape": [8, 8], "pieces": 2, "element_bytes": 8}
    assert sum(plans(split, "--dtype float16 --sizes 3 5")[0]["shares"]) == 128


def test_the_regions_of_a_split_cover_it_once(plans):
    for case in load_cases("split"):
        fields = case["input"]
        if case["expected"]["strategy"] == "rejected":
            continue
        theirs, ours = plans(fields, "--compare")
        assert theirs["strategy"] == case["expected"]["strategy"]
        assert len(theirs["shares"]) == case["expected"]["used_cores"]
        for plan in (theirs, ours):
            assert sum(plan["shares"]) == np.prod([*fields["shape"], fields["element_bytes"]])
            boxes = np.array([[r["rows"], r["columns"]] for own in plan["regions"] for r in own])
            begins, ends = boxes.reshape(-1, 2, 2).transpose(2, 0, 1)
            shared = np.minimum(ends, ends[:, None]) > np.maximum(begins, begins[:, None])
            assert not np.triu(shared.all(axis=-1), 1).any()


def test_a_split_shows_the_librarys_own_plan(run, plans):
    text = repr(sc.plan_split((4096, 6144), "bfloat16", [4096, 1024, -1], -1, workers=4))
    assert "strategy rows, 4 x 1 workers" in text
    (plan,) = plans(SPLIT, "--cores 4")
    assert (plan["strategy"], plan["shares"]) == ("rows", [1024 * 6144 * 2] * 4)
    assert re.search(r"3 +3072-4095 +0-6143 +12582912 +25\.0%", run(SPLIT, "--cores 4"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no problem"),
        ([FLAGS, "--cores 0"], "cores is 0; expected 1 to 4096"),
        ([SPLIT, "--cores 0"], "cores is 0; expected 1 to 4096"),
        ([FLAGS, "--machine ascend --tile-rows 0"], "tile_rows is 0"),
        ([FLAGS, "--machine ascend --tile-keys 0"], "tile_keys is 0"),
        ([FLAGS, "--tile-keys 64"], "tile_keys is given; expected it only for attention on an"),
        ([FLAGS, "--kv-lens 5 -5"], "kv_lens[1] is -5"),
        ([FLAGS, "--kv-lens 5 5 5"], "q_lens has 2 entries; expected 1 or 3"),
        ([FLAGS, "--kv-heads 0"], "KV heads is 0"),
        (["--q-lens 5 --q-heads 0"], "q_heads is 0"),
        ([{"shape": [4], "pieces": 2, "dtype": "int16", "element_bytes": 8}], "the 2 of int16"),
        ([FLAGS, "--dtype int8"], "dtype int8"),
        ([FLAGS, "--right 5"], "--right is 5; expected 0"),
        ([b'{"q_lens": [4], "q_heads": 2, "q_lens": [8]}'], "q_lens is both [4] and [8]"),
        ([{"problem": FILE, "q_heads": 16}], "q_heads is both 16 and 8"),
        ([FLAGS, "--machine h100 --batch-invariant"], "only in plans for the CPU"),
        (["--q-lens 1 --q-heads 1 --batch 99999999999"], "batch is 99999999999"),
        (["--q-lens 2000000000 --q-heads 64"], "128000000000 rows; expected at most"),
        (["--q-lens 999999 --q-heads 1 --machine ascend --tile-rows 1"], "at most 262144 to show"),
        ([FILE | {"kv_head": 2}], "unknown key 'kv_head'; expected kv_heads"),
        ([FILE | {"core": 2}], "unknown key 'core'; expected cores"),
        ([FILE | {"mask": {"causal": True}}], "unknown key 'causal'; expected one of left, right"),
        ([{"problem": FILE, "notes": ""}], "unknown key 'notes'"),
        ([{"shape": [4], "pieces": 2, "dim": 0}], "unknown key 'dim'"),
        ([FILE | {"mask": "causal"}], "mask is 'causal'; expected a JSON object"),
        ([FILE | {"mask": {"prefix": 4}}, "--machine ascend"], "mask.prefix is 4; expected 0"),
        ([FILE | {"q_heads": "8"}], "q_heads is '8'; expected an integer"),
        ([FILE | {"batch_invariant": "no"}], "expected true or false"),
        ([FILE | {"machine": "tpu"}], "machine is 'tpu'; expected cpu or ascend or h100"),
        ([FILE | {"version": 2}], "version is 2; expected 1"),
        ([FILE | {"reduce_rows": 0}], "reduce_rows is 0"),
        (
            [{"batch": 2, "kv_heads": 1, "q_len": 1, "kv_lens": [9, 4], "kv_cumulative": True}],
            "kv_lens[1] is 4 after 9",
        ),
        ([{"q_lens": [4]}], "q_heads is missing"),
        ([b'{"q_lens": [1,]}'], "problem.json is not valid JSON: "),
        ([b"[1, 2]"], "expected a JSON object"),
        ([Path("no such file.json")], "No such file"),
        ([{"shape": 4, "pieces": 2}], "shape is 4; expected a sequence"),
        ([{"shape": [4], "pieces": 2, "element_bytes": 0}], "element_bytes is 0"),
        ([SPLIT, "--machine h100"], "expected cpu or ascend for a split"),
        ([SPLIT, "--partitioner heads"], "expected ascend or splitcore for a split"),
    ],
)
def test_bad_input_is_named(run, arguments, message):
    assert message in run(*arguments, status=1)


def test_the_picture_has_every_visible_pair_once():
    mask = {"left": 200, "right": 0, "prefix": 4}
    flags = {"q_lens": [1], "kv_lens": [3000], "q_heads": 1, "mask": mask, "machine": "h100"}
    flags["dtype"] = "float16"
    (plan,) = plan_attention.report(read_request(None, flags), ["splitcore"]).plans
    picture = plan.make_picture()
    keys = [
        np.multiply([box.left, box.right], 3000 / picture.outlines[0].right)
        for box in picture.boxes
    ]
    assert np.round(keys).tolist() == [[0, 4], [2799, 2927], [2927, 3000]]
    assert len(picture.cuts) == len({box.core for box in picture.boxes}) - 1 > 0


def test_titles_stay_text(run, tmp_path):
    pytest.importorskip("matplotlib")
    name = r"$5 [red]or $\x_{ <b> :smile: [bold].json"
    (tmp_path / name).write_text(json.dumps(FILE))
    picture = tmp_path / "plan.svg"
    assert run(tmp_path / name, "--plot", picture).startswith(f"{name}\n")
    assert name in ElementTree.parse(picture).getroot().itertext()
    assert run(FILE, "--title '[/x] \x1b[2J'").startswith("[/x]  [2J\n")


@pytest.mark.parametrize(
    "flags",
    [
        "--q-lens 1 --kv-lens 90 0 7 --q-heads 20 --shared-prefix-len 4000 --cores 12",
        "--q-lens 0 --q-heads 1 --machine ascend",
        f"{SPLIT} --machine ascend --compare",
        "--shape 0 0 --pieces 2",
    ],
)
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_pictures_are_drawn(run, tmp_path, flags):
    image = pytest.importorskip("matplotlib.image")
    run(flags, "--plot", tmp_path / "plan.png")
    pixels = image.imread(tmp_path / "plan.png")[..., :3]
    coloured = (np.ptp(pixels, axis=-1) > 0.1).mean()
    assert coloured == 0 if re.search("(lens|shape) 0", flags) else coloured > 0.05


def test_a_picture_goes_to_the_named_file(run, tmp_path):
    pytest.importorskip("matplotlib")
    run("--shape 4 --pieces 2 --plot", tmp_path / "plan")
    assert (tmp_path / "plan").read_bytes().startswith(b"\x89PNG")


def test_a_picture_that_cannot_be_saved_is_an_error(run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    assert "'txt' is not supported" in run(FLAGS, "--plot", tmp_path / "plan.txt", status=1)
    monkeypatch.setattr(command, "installed", lambda _: False)
    assert "splitcore[plot]" in run(FLAGS, "--plot", tmp_path / "plan.png", status=1)
    assert not list(tmp_path.iterdir())


def test_documented_commands_run(run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    page = (ROOT / "docs/planner.md").read_text().replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "problem.json").write_text(re.findall("```json\n(.*?)```", page, re.DOTALL)[0])
    np.save("window.npy", np.eye(455, dtype=bool))  # In place of the video example's blocks.
    commands = re.findall("^splitcore plan (.*)", page, re.MULTILINE)
    assert commands
    for flags in commands:
        assert run(flags)
