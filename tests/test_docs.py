"""The manual's Python snippets run, and its links, scripts and names exist."""

import importlib
import pkgutil
import re
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(FENCE.findall(page.read_text("utf-8")), 1)
    if language == "python"
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def write_stand_ins(code):
    """Tiny models and data, in folders with the hub's names. A folder wins over the hub."""
    from tests.transformer.hf import toy

    tokenizer = toy.make_tokenizer()
    tokenizer.add_tokens(["A", "B", "C"])
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    for name in re.findall(r'"([\w.-]+/[\w.-]+)"', code):
        if f'load_dataset("{name}"' in code:
            texts, labels = toy.make_rows(3200, classes=2)
            rows = pytest.importorskip("datasets").Dataset.from_dict(
                {"text": texts, "label": labels}
            )
            rows.to_parquet(f"{name}/train.parquet")
        else:
            config = toy.transformers.AutoConfig.for_model(
                "gpt2" if "gpt" in name else "bert", **sizes
            )
            toy.transformers.AutoModel.from_config(config).save_pretrained(name)
            tokenizer.save_pretrained(name)


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "calibration" in code:
        for package in ("sklearn", "matplotlib"):
            pytest.importorskip(package)
    if "peft" in code:
        pytest.importorskip("peft")
    if "load_dataset" in code:
        settings = pytest.importorskip("datasets").config
        monkeypatch.setattr(settings, "HF_DATASETS_CACHE", tmp_path / "cache")
    if "from_pretrained" in code:
        write_stand_ins(code)
    exec(compile(code, "snippet", "exec"), {"__name__": "snippet"})


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@each_page
def test_named_scripts_exist(page):
    text = page.read_text("utf-8")
    names = re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.(?:py|sh)\b", text)
    names += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert not [name for name in names if not (ROOT / name).exists()]


API = ROOT / "docs/api.md"


def public_modules(name):
    """By their files, so that a module whose extra is missing need not be imported."""
    folders = importlib.import_module(name).__path__
    inside = [module.name for module in pkgutil.iter_modules(folders)]
    return [name, *(f"{name}.{x}" for x in inside if not x.startswith("_"))]


MODULES = [*public_modules("bayes_kernels"), *public_modules("bayesian_transformer")]


def listed(heading):
    """The linked names in the first column of that section's table."""
    section = prose(API).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\|(.*?)\|", section, re.MULTILINE)
    return sorted(re.findall(r"\[`(.*?)`\]", "".join(cells)))


def test_the_api_page_has_a_section_for_each_public_module():
    assert sorted(re.findall(r"^## `(.*)`$", prose(API), re.MULTILINE)) == sorted(MODULES)


@pytest.mark.parametrize("name", MODULES)
def test_the_api_page_lists_exactly_the_exported_names(name):
    if name.endswith(".hf"):
        pytest.importorskip("transformers")
    module = importlib.import_module(name)
    assert listed(f"`{name}`") == sorted(module.__all__)
    assert all(hasattr(module, x) for x in module.__all__)


def test_the_api_page_lists_exactly_the_commands(capsys):
    from bayes_kernels.__main__ import main
    from bayesian_transformer._cli.arguments import parser

    commands = []
    programs = {"python -m bayes_kernels": main, "bayesian-transformer": parser().parse_args}
    for program, run in programs.items():
        with pytest.raises(SystemExit):
            run(["--help"])
        names = re.findall(r"^ {4}(\w+)", capsys.readouterr().out, re.MULTILINE)
        commands += [f"{program} {name}" for name in names]
    assert listed("Commands") == sorted(commands)
