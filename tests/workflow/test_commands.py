"""train, predict and evaluate, as a user runs them."""

import json
import shutil

import pytest

from bayesian_transformer import load
from tests.workflow import tickets
from tests.workflow.tickets import refused, run

FIELDS = ["prediction", "confidence", "uncertainty", "needs_review"]
QUICK = ("--epochs", 3, "--max-error-rate", 0.2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = tickets.write(folder / "tickets.csv", tickets.rows(500))
    run("train", data, "--output", folder / "model", *QUICK)
    return folder


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    tickets.write("new.csv", tickets.rows(60, seed=1))
    return tmp_path


def test_the_folder_has_a_report_and_no_text(trained):
    assert sorted(x.name for x in trained.iterdir()) == ["model", "tickets.csv"]
    assert len({path.stat().st_mode for path in (trained / "model").iterdir()}) == 1
    report = json.loads((trained / "model" / "report.json").read_text("utf-8"))
    assert sum(report["rows"].values()) == 500
    result = report["tasks"]["label"]
    assert min(result[x]["accuracy"] for x in ("model", "baseline")) > 0.95
    assert result["model"]["answered"] > 0.5
    text = tickets.rows(1)[0]["text"].encode()
    assert not any(text in path.read_bytes() for path in (trained / "model").iterdir())


def test_predict_keeps_rows_and_columns_and_agrees_with_load(here):
    given = tickets.rows(60, seed=1)
    given[3]["text"], given[4]["text"] = "", "=1+1 refund [SEP]"
    run("predict", "model", tickets.write("new.csv", given), "--output", "out.jsonl")
    found = [json.loads(line) for line in (here / "out.jsonl").read_text("utf-8").splitlines()]
    assert list(found[0]) == [*given[0], *FIELDS]
    assert [(x["id"], x["text"] or "") for x in found] == [(x["id"], x["text"]) for x in given]
    assert [x["prediction"] for x in found[5:]] == [x["label"] for x in given[5:]]
    assert found[3]["needs_review"] and not all(x["needs_review"] for x in found)
    direct = load("model").predict(x["text"] for x in given)
    assert direct == [{key: x[key] for key in FIELDS} for x in found]

    run("predict", "model", "new.csv", "--output", "out.csv")
    cells = tickets.read("out.csv")
    assert cells[7]["id"] == "00007" and cells[4]["text"].startswith("'=1+1")
    assert {x["prediction"] for x in cells} == {"Billing", "'=Tech", "Café"}


def test_the_trained_column_is_found_in_another_case(here):
    config = json.loads((here / "model" / "config.json").read_text("utf-8"))
    (here / "model" / "config.json").write_text(json.dumps(config | {"text_column": "Summary"}))
    (here / "new.csv").write_text("summary,comment\ncrash login,invoice refund\n")
    run("predict", "model", "new.csv", "--output", "out.jsonl")
    assert json.loads((here / "out.jsonl").read_text("utf-8"))["prediction"] == "=Tech"


def test_a_file_with_no_rows_gives_one(here):
    (here / "none.csv").write_text("id,text\n")
    run("predict", "model", "none.csv", "--output", "out.csv")
    assert (here / "out.csv").read_text("utf-8-sig").count("\n") == 1


def test_load_reads_a_long_text_to_its_end_and_names_bad_ones(trained, caplog):
    model, long = load(trained / "model"), "worda " * 1500
    first, second = model.predict([long + "refund", long + "crash"])
    assert first["confidence"] != second["confidence"] and not caplog.text
    assert model.predict([]) == []
    model.longest = 100
    model.predict([long, "short", long])
    assert "2 texts are longer" in caplog.text
    for bad, message in (("one", "one string"), (["a", None], "text 1"), (["\ud800"], "Unicode")):
        with pytest.raises((TypeError, ValueError), match=message):
            model.predict(bad)


def test_evaluate_counts_mistakes_and_keeps_their_text_as_text(here, capsys):
    given = tickets.rows(60, seed=1)
    given[10] |= {"text": "invoice refund <script>\x1b[2J", "label": "Café"}
    given[11]["label"] = ""
    data = tickets.write("checked.csv", given)
    run("evaluate", here / "model", data, "--json", "e.json", "--html", "e.html")
    result = json.loads((here / "e.json").read_text("utf-8"))["tasks"]["label"]
    assert result["figures"]["accuracy"] == pytest.approx(58 / 59)
    assert result["unlabelled_rows"] == 1 and sum(map(sum, result["confusion"])) == 59
    assert result["confusion"][result["labels"].index("Café")][result["labels"].index("Billing")]
    assert [(x["row"], x["prediction"]) for x in result["mistakes"]] == [(11, "Billing")]
    assert result["risk_coverage"][-1] == {"coverage": 1, "error": pytest.approx(1 / 59)}
    page, printed = (here / "e.html").read_text("utf-8"), capsys.readouterr().out
    assert "&lt;script&gt;" in page and "<script>" not in page and "data:image/png" in page
    assert "model on checked.csv" in page and str(here) not in page
    assert "<script>" in printed and "\x1b" not in printed


def test_several_tasks_from_a_trained_model_and_compressed(here):
    names = ("--label-column", "label", "--label-column", "tags", "--label-column", "cost")
    kinds = ("--task", "class", "--task", "labels", "--task", "number")
    options = ("--from", "model", "--compress", *names, *kinds, *QUICK)
    run("train", "tickets.csv", "--output", "three", *options)
    model = load("three")
    (found,) = model.predict(["huge refund asap worda wordb wordc"])
    assert list(found) == list(model.fields)
    assert (found["label_prediction"], found["tags_prediction"]) == ("Billing", ["urgent"])
    assert 2700 < found["cost_low"] < found["cost_prediction"] < found["cost_high"] < 3300
    run("evaluate", "three", "new.csv", "--json", "e.json", "--html", "e.html")
    tasks = json.loads((here / "e.json").read_text("utf-8"))["tasks"]
    assert tasks["tags"]["figures"]["micro_f1"] > 0.9 and tasks["cost"]["figures"]["rmse"] < 100
    assert tasks["cost"]["figures"]["interval_coverage"] > 0.7
    for suffix in ("csv", "parquet"):
        run("predict", "three", "new.csv", "--output", f"out.{suffix}")
    assert "cost_high" in tickets.read("out.csv")[0]
    run("train", "tickets.csv", "--output", "again", "--from", "three", "--epochs", 1)


def test_an_encoder_is_converted_and_its_cut_texts_are_counted(here, capsys):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained("bert")
    tokenizer.save_pretrained("bert")
    run("train", "tickets.csv", "--output", "tuned", "--from", "bert", "--epochs", 1)
    printed = capsys.readouterr().out
    assert "were cut to 8 tokens" in printed and "The baseline wins" in printed
    assert "Every answer is marked for review" in printed
    assert "Bayesian" in type(load("tuned").model).__name__
    run("predict", "tuned", "new.csv", "--output", "out.csv")
    assert "texts are longer" in capsys.readouterr().err
    assert "train --from" in refused(capsys, "predict", "bert", "new.csv", "--output", "b.csv")
    compressed = ("--from", "bert", "--compress")
    assert "--compress" in refused(capsys, "train", "tickets.csv", "--output", "x", *compressed)


def test_an_interrupted_run_resumes_to_the_same_model(here, capsys, monkeypatch):
    from bayesian_transformer._workflow import checkpoints

    save, command = checkpoints.save, ("train", "tickets.csv", "--output", "model", "--overwrite")
    before = (here / "model" / "model.safetensors").read_bytes()

    def save_and_stop(path, parts, history):
        save(path, parts, history)
        if len(history) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", save_and_stop)
        assert "resume" in refused(capsys, *command, *QUICK)
    assert (here / "model" / "model.safetensors").read_bytes() == before
    shutil.rmtree("model")
    assert "other data or options" in refused(capsys, *command[:-1], "--seed", 5, *QUICK)
    run(*command[:-1], *QUICK)
    assert "resuming after epoch 2" in capsys.readouterr().err
    assert (here / "model" / "model.safetensors").read_bytes() == before
    assert not (here / "model.unfinished").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict model new.csv --output new.csv --overwrite", "is an input"),
        ("predict model new.csv --output link.csv --overwrite", "is an input"),
        ("predict model new.csv --output tickets.csv", "--overwrite"),
        ("predict model new.csv --output out.txt", ".parquet"),
        ("predict model new.csv --output new.csv/out.csv", "cannot write"),
        ("predict model answered.csv --output out.csv", "--prefix"),
        ("predict model absent.csv --output out.csv", "absent.csv"),
        ("predict model new.csv --output out.csv --text-column body", "body"),
        ("predict model new.csv --output out.csv --device abacus", "abacus"),
        ("predict notes new.csv --output out.csv", "config.json"),
        ("evaluate model new.csv --json model/config.json --overwrite", "is an input"),
        ("evaluate model strange.csv", "Legal"),
        ("train tickets.csv --output model", "--overwrite"),
        ("train tickets.csv --output notes --overwrite", "train did not write"),
        ("train tickets.csv --output model --from model --overwrite", "is an input"),
        ("train tickets.csv --output new.csv --overwrite", "is a file"),
        ("train few.csv --output other", "20 distinct texts"),
        ("train tickets.csv --output other --task class --task number", "--task"),
        ("train tickets.csv --output other --max-error-rate 5", "between 0 and 1"),
        ("train tickets.csv --output other --epochs 0", "--epochs"),
        ("train tickets.csv", "--output"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(here, capsys, command, cause):
    some = tickets.rows(20)
    tickets.write("few.csv", some * 5)
    tickets.write("answered.csv", [x | {"Prediction": "x"} for x in some])
    tickets.write("strange.csv", [*some, some[0] | {"label": "Legal"}])
    (here / "link.csv").symlink_to("new.csv")
    (here / "notes").mkdir()
    (here / "notes" / "mine.txt").write_text("mine")

    def files():
        return {x: (x.stat().st_size, x.stat().st_mtime_ns) for x in here.rglob("*")}

    before = files()
    assert cause in refused(capsys, *command.split())
    assert files() == before
