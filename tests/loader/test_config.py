import pytest

import maskloom as ml
from tests import toy
from tests.toy import fingerprints

RECIPE = """
data: {path}
seq_len: 32
batch_size: 4
rows: pairs
objective:
  unit: word
  rate: {{start: 0.3, end: 0.15, over_rows: 100}}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_overrides_is_the_python_recipe(encoding, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE.format(path=toy.sample().path), encoding, newline="\r\n")
    loader = ml.Loader.from_config(tmp_path / "recipe.yaml", ["rows.task=sop", "seed=3"], last="pad")
    objective = ml.MLM(unit="word", rate=ml.Ramp(0.3, 0.15, over_rows=100))
    expected = ml.Loader(toy.sample(), 32, 4, rows=ml.Pairs(task="sop"), objective=objective, seed=3, last="pad")
    assert fingerprints(loader) == fingerprints(expected)


def test_a_recipe_can_split_and_mix_its_data():
    path = str(toy.sample().path)
    side = {"path": path, "split": {"fraction": 0.1, "side": "held_out"}}
    loader = ml.Loader.from_config({"data": {"mix": {"x": {**side, "weight": 3}, "y": {"path": path, "weight": 1}}}})
    assert loader.data.shares == {"x": 0.75, "y": 0.25}
    assert loader.data.parts["x"][0].digest == toy.sample().split(0.1)[1].digest


def test_layouts_take_options():
    overrides = ["layout=static", "layout.micro_batch_size=2"]
    assert ml.Loader.from_config(None, overrides, data=toy.sample()).layout == ml.layouts.Static(micro_batch_size=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seqlen=8", "unknown key, 'seqlen'. Did you mean 'seq_len'"),
        ("objective.rat=0.3", "'objective.rat'. Did you mean 'rate'"),
        ("rate=0.3", "Did you mean 'objective.rate'"),
        ("rows.kind=pair", "Did you mean 'pairs'"),
        ("rows.task=sop", "rows.kind=pairs"),
        ("objective.rate.start=0.3", "end=None"),
        ("seq_len=long", "seq_len='long' must be a whole number"),
        ("seq_len", "key=value"),
        ("seq_len=[1", "can't be read"),
        ("seq_len=${nowhere}", "can't be read"),
    ],
)
def test_a_wrong_override_says_what_was_meant(override, message):
    with pytest.raises(ml.OptionError, match=message):
        ml.Loader.from_config(None, [override], data=toy.sample())


@pytest.mark.parametrize(
    "content", ["- 1", "a: [", "just words", "x: !!python/object/apply:os.getpid []", "seed: 1\nseed: 2", None]
)
def test_a_bad_file_is_refused_by_name(content, tmp_path):
    if content:
        (tmp_path / "recipe.yaml").write_text(content)
    with pytest.raises(ml.OptionError, match=r"recipe\.yaml"):
        ml.Loader.from_config(tmp_path / "recipe.yaml", data=toy.sample())


def test_an_option_object_in_a_recipe_is_refused_rather_than_taken_for_the_default():
    with pytest.raises(ml.OptionError, match=r"objective=Causal\(\) to from_config as a keyword"):
        ml.Loader.from_config({"objective": ml.Causal()}, data=toy.sample())
