import codecs
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from buildtool.compiler.options import OPTIONAL_PASSES, REWRITES, Dim, Extent
from buildtool.errors import RecipeError
from buildtool.formats.schema import load_schema
from buildtool.recipe import read_recipes
from buildtool.recipe.shapes import parse_extent
from buildtool.targets import TARGETS

ROOT = Path(__file__).parents[2]

CLEAN = """\
name: tiny
version: 1.10.0
model:
  python: model.py:Net
  args: {rate: 0.001, bias: false}
dims:
  batch: {max: 8}
inputs:
  x: {dtype: float32, shape: [batch, 4]}
  ids: {dtype: int64, shape: [batch, 4], range: [0, 9]}
outputs: [y]
precision: bf16
target: sm_90
autotune: "off"
verify: {tolerance: 0.001}
package: {alignment: 16384}
"""


def read(project, text, *settings):
    project.recipe.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_recipes([project.recipe], settings)


def mistakes(project, text, *settings):
    with pytest.raises(RecipeError) as caught:
        read(project, text, *settings)
    return str(caught.value)


@pytest.mark.parametrize(
    "typed",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        f"# a comment\n---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
        CLEAN.replace("x: {", "x: &tensor {").replace(
            "{dtype: int64, shape: [batch, 4],", "{<<: *tensor, dtype: int64,"
        ),
        CLEAN.replace("bf16", "BF16"),
        CLEAN.replace("bf16", "{default: bfloat16}"),
        CLEAN.replace("float32", "float").replace("int64", "long"),
        CLEAN.replace("float32", "torch.float32"),
        CLEAN.replace("sm_90", "sm90"),
        CLEAN.replace('"off"', "off"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("false", "no"),
        CLEAN.replace("16384", "16K"),
        CLEAN.replace("16384", "16 KiB"),
        CLEAN.replace("max: 8", "max: '8'"),
        CLEAN.replace("max: 8", "max: 8.0"),
        CLEAN.replace("[y]", "y"),
        CLEAN.replace("model.py", "./model.py"),
        CLEAN.replace("rate: 0.001, bias: false", "bias: false, rate: 0.001") + "samples:\n",
    ],
    ids=range(21),
)
def test_a_recipe_means_the_same_however_it_is_typed(project, typed):
    assert read(project, typed) == read(project, CLEAN)


def test_paths_may_hold_spaces_and_a_tilde(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder / "home"))
    file = project.write("home/my models/net.py", "")
    (recipe,) = read(project, CLEAN.replace("model.py", "~/my models/net.py"))
    assert recipe.export.source.path == file


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("precision:", "precison:", "12:1: unknown key 'precison'; did you mean 'precision'?"),
        ("bf16", "bf61", "12:12: precision: 'bf61' is not known; did you mean 'bf16'?"),
        ("bf16", "[fp32, bf16]", "list them under 'matrix'"),
        ("1.10.0", "1.10", "2:10: version: '1.10' is not valid; expected a semantic version with three numbers"),
        ("name: tiny", "name: ../tiny", "1:7: name: '../tiny' is not valid"),
        ("name: tiny", 'name: "tiny\\n"', "1:7: name: 'tiny\\n' is not valid"),
        ("name: tiny", "name: a\nname: b", "2:1: duplicate key 'name' (also at recipe.yaml:1:1)"),
        ("name: tiny", "name: tiny\nformat: 2", "2:9: this recipe has format 2, newer than 1"),
        ("name: tiny", "name: !!python/object/apply:os.getcwd []", "no use for the YAML tag"),
        ("name: tiny\n", "", "1:1: 'name' is missing"),
        ("name: tiny", "name:\xa0tiny", "there is a no-break space"),
        ("  python", "\tpython", "4:1: YAML does not allow tabs here"),
        ("model.py", "modle.py", "4:11: model.python: there is no file modle.py; did you mean 'model.py'?"),
        ("  args:", "  timm: resnet18\n  args:", "3:1: model: give exactly one of"),
        ("  args:", "  class: AutoModel\n  args:", "5:10: model.class: this applies only to huggingface"),
        ("{max: 8}", "{min: 2}", "7:3: dims.batch: 'max' is missing"),
        ("{max: 8}", "{min: 9, max: 8}", "min is above max"),
        ("{max: 8}", "{max: 8, tune: [16]}", "7:26: dims.batch.tune[0]: 16 cannot occur"),
        ("{max: 8}", "{max: 8}\n  seq: {max: 4}", "8:3: dims.seq: no input's shape uses this dim"),
        ("[batch, 4]}", "[bacth, 4]}", "9:31: inputs.x.shape[0]: 'bacth' is not declared under 'dims'; did you mean"),
        ("[batch, 4]}", "[batch/batch]}", "cannot read 'batch/batch'"),
        ("[batch, 4]}", "[batch-1]}", "'batch-1' can be below 1"),
        ("[batch, 4]}", "[batch, 1000000, 1000000]}", "the limit is 2^36"),
        ("[0, 9]", "[0.5, 9]", "int64 holds whole numbers"),
        ("[0, 9]", "[9, 0]", "the lower one first"),
        ("  x:", "  x; y:", "9:3: inputs: 'x; y' is not valid"),
        ("16384", "5000", "must be a power of two, such as 8192"),
        ("[y]", "[y", "expected ',' or ']'"),
        ("[y]", "[y]\n---\nname: other", "a file holds one recipe"),
    ],
)
def test_a_mistake_is_located_and_explained(project, old, new, message):
    report = mistakes(project, CLEAN.replace(old, new))
    assert message in report
    assert re.fullmatch(r"recipe\.yaml:\d+:\d+: .*", report)


def test_all_mistakes_are_reported_at_once_without_torch(project):
    project.recipe.write_text(CLEAN.replace("float32", "float33").replace("[0, 9]", "[9, 0]") + "sampels: []\n")
    script = (
        "import sys; from buildtool.cli import main\n"
        "status = main(['build', 'recipe.yaml'])\n"
        "assert 'torch' not in sys.modules; sys.exit(status)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 2
    assert [line.split(":")[1] for line in run.stderr.splitlines()] == ["9", "10", "17"]
    assert not (project.folder / ".buildtool").exists()


def test_what_is_not_built_yet_is_refused_by_name(project):
    (line,) = mistakes(project, CLEAN, "target.libraries=[cublaslt]").splitlines()
    assert "is not supported yet" in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 5000, "nested at most 32 deep"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases expanded"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested at most 32 deep"),
        ("a: &a [*a]", "needs a finished &a"),
        ("#" * (2 << 20), "at most 1 MiB"),
        (CLEAN + "matrix:\n" + "".join(f"  model.args.a{n}: [1, 2, 3]\n" for n in range(20)), "the limit is 256"),
        (b"\xff\x00\x80", "not UTF-8 or UTF-16"),
        ("", "a recipe is a mapping"),
    ],
    ids=range(8),
)
def test_limits(project, text, message):
    assert message in mistakes(project, text)


def test_extends_merges_and_keeps_paths_relative_to_each_file(project):
    project.write("base/model.py", "")
    project.write("base/common.yaml", CLEAN.replace("target: sm_90", "target: {arch: sm_90, threads: 3}"))
    (recipe,) = read(project, "extends: base/common.yaml\ntarget: cpu\ndims: {batch: {min: 2}}\nverify: null")
    assert recipe.export.source.path == project.folder / "base/model.py"
    assert (recipe.target, recipe.threads, recipe.tolerance) == ("cpu", 3, None)
    assert recipe.export.dims == (Dim("batch", 2, 8),)


def test_a_mistake_in_a_parent_names_the_parent(project):
    project.write("base.yaml", CLEAN.replace("bf16", "bf61"))
    assert mistakes(project, "extends: base.yaml").startswith("base.yaml:12:12:")


def test_a_cycle_of_extends_is_named(project):
    project.write("other.yaml", "extends: recipe.yaml")
    assert "a cycle: recipe.yaml -> other.yaml -> recipe.yaml" in mistakes(project, "extends: other.yaml")


def test_a_matrix_gives_every_combination_and_set_pins_an_axis(project):
    text = CLEAN + "matrix: {precision: [fp32, BF16], dims.batch.max: [2, 4]}"
    found = {(recipe.precision.default, recipe.export.dims[0].max) for recipe in read(project, text)}
    assert found == {("fp32", 2), ("fp32", 4), ("bf16", 2), ("bf16", 4)}
    assert [recipe.precision.default for recipe in read(project, text, "precision=fp16")] == ["fp16", "fp16"]


def test_set_changes_one_field(project):
    (plain,), (changed,) = read(project, CLEAN), read(project, CLEAN, "target.threads=2", "version=2.0.0")
    assert changed == replace(plain, threads=2, version="2.0.0")
    assert mistakes(project, CLEAN, "dims.batch.mx=3").startswith("--set dims.batch.mx=3: dims.batch: unknown key")
    assert "expected FIELD=VALUE" in mistakes(project, CLEAN, "precision")


def test_set_may_fix_a_dim_but_not_misspell_one(project):
    fixed = read(project, CLEAN, "inputs.x.shape=[2, 4]", "inputs.ids.shape=[2, 4]")
    assert fixed == read(project, CLEAN.replace("dims:\n  batch: {max: 8}\n", "").replace("batch", "2"))
    assert "dims.batc: no input's shape uses" in str(mistakes(project, CLEAN, "dims.batc.max=4"))


def test_set_reaches_a_dotted_input(project):
    (recipe,) = read(project, CLEAN.replace("  x:", "  pair.0:"), "inputs.pair.0.dtype=half")
    assert recipe.export.entries[0].tensors[0].dtype == "float16"


@pytest.mark.parametrize(
    ("text", "extent"),
    [
        ("seq", Extent("seq", 1, 0)),
        ("4*seq", Extent("seq", 4, 0)),
        ("1 + seq * 2", Extent("seq", 2, 1)),
        ("seq-1", Extent("seq", 1, -1)),
        ("3*4", Extent(None, 0, 12)),
        *((text, None) for text in ("a+b", "8-seq", "seq/2", "", "4 seq", "?")),
    ],
)
def test_shape_expressions(text, extent):
    assert parse_extent(text) == extent


_FIELDS = [
    *load_schema("recipe")["properties"],
    *("model.python", "model.weights", "model.depends", "model.huggingface", "dims.batch", "dims.batch.tune"),
    *("dims.batch.multiple_of", "inputs.x", "inputs.x.shape", "inputs.ids.range", "inputs.x.value", "entries.a"),
    *("entries.a.inputs", "target.cc", "verify.tolerance", "package.formats", "matrix.name"),
]
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.just("batch"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["max", "shape", "x"]), inner),
    max_leaves=4,
)


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(_FIELDS), _VALUES, min_size=1, max_size=3))
def test_any_value_anywhere_is_read_or_refused_with_its_place(project, fields):
    try:
        recipes = read(project, CLEAN, *(f"{field}={json.dumps(value)}" for field, value in fields.items()))
    except RecipeError as error:
        assert str(error).startswith(("recipe.yaml:", "--set "))
    else:
        assert all(recipe.export.entries[0].tensors for recipe in recipes)


def test_the_shipped_recipes_are_valid():
    recipes = read_recipes((ROOT / "recipes").glob("*.yaml"))
    assert {recipe.name for recipe in recipes} >= {"minilm", "sentiment", "gpt2", "resnet50", "vit"}


def _described_fields(schema, prefix=""):
    for part in (schema, schema.get("then", {}), schema.get("additionalProperties"), schema.get("items")):
        for key, field in (part.get("properties", {}) if isinstance(part, dict) else {}).items():
            yield f"{prefix}{key}", field
            yield from _described_fields(field, f"{prefix}{key}.")


@pytest.mark.parametrize("name", ["recipe", "manifest"])
def test_schemas_are_valid_and_describe_every_field(name):
    Draft202012Validator.check_schema(load_schema(name))
    fields = dict(_described_fields(load_schema(name)))
    assert len(fields) > 30
    assert [key for key, field in fields.items() if not field.keys() & {"description", "$ref"}] == []


def test_the_schema_knows_exactly_the_targets_that_exist():
    assert load_schema("recipe")["$defs"]["arch"]["enum"] == ["cpu", "cuda", *TARGETS]


def test_the_manual_covers_every_field_and_its_examples_are_valid(project):
    manual = (ROOT / "docs/recipes.md").read_text()
    schema = load_schema("recipe")
    fields = [*dict(_described_fields(schema)), *dict(_described_fields(schema["$defs"]["inputs"], "inputs."))]
    documented = {name.replace(".*", "") for name in re.findall(r"`([\w.*]+)`", manual)}
    documented |= {name.partition(".")[0] for name in documented}
    in_tables = ("precision.overrides.", "autotune.candidates.", "passes.presets.")
    names = [field.rpartition(".")[2] if field.startswith(in_tables) else field for field in fields]
    assert [name for name in (*names, *OPTIONAL_PASSES, *REWRITES) if name not in documented] == []
    examples = re.findall(r"```yaml\n(name:.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        assert read(project, example)
