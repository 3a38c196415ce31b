"""From a CSV file of labelled texts to calibrated predictions, with the doubtful ones flagged.

    python examples/csv_to_predictions.py reviews.csv "A joy to watch." "Hard to say." --save model

Needs the `transformers` and `calibration` extras.
"""

import argparse
import codecs
import collections
import csv
import io
import sys
import unicodedata
from pathlib import Path
from typing import Any

MAX_TOKENS = 512
FEWEST_OF_A_LABEL = 10
Rows = list[tuple[str, str]]  # text, label


def train(rows: Rows, tokenizer: Any, args: argparse.Namespace) -> Any:
    from sklearn.model_selection import train_test_split
    from transformers import Trainer, TrainingArguments, set_seed

    from bayesian_transformer import hf

    names = sorted({label for _, label in rows})

    def split(rows: Rows, share: float) -> list[Rows]:
        labels = [label for _, label in rows]
        return train_test_split(rows, test_size=share, stratify=labels, random_state=0)

    def encode(rows: Rows) -> dict[str, Any]:
        ids = tokenizer([text for text, _ in rows], truncation=True).input_ids
        return {"input_ids": ids, "labels": [names.index(label) for _, label in rows]}

    # The weights, the temperature and the threshold each need rows of their own.
    kept, held_out = split(rows, 0.3)
    for_weights = encode(kept)
    for_temperature, for_threshold = map(encode, split(held_out, 0.5))

    set_seed(0)
    config = hf.BayesianTransformerConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        id2label=dict(enumerate(names)),
    )
    model = hf.BayesianTransformerForSequenceClassification(config)
    model.fit_ngrams(**for_weights)
    pairs = zip(for_weights["input_ids"], for_weights["labels"], strict=True)
    Trainer(
        model,
        TrainingArguments(
            args.save,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=32,
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to="none",
            train_sampling_strategy="group_by_length",
        ),
        train_dataset=[{"input_ids": ids, "labels": label} for ids, label in pairs],
        processing_class=tokenizer,
        optimizers=(model.make_optimizer(), None),
        callbacks=[hf.TemperatureAnnealingCallback()],
    ).train()

    model.fit_unfamiliarity(for_weights["input_ids"])
    model.calibrate(**for_temperature)
    rule = model.fit_review_threshold(**for_threshold, max_error_rate=args.max_error_rate)
    print(f"Answers {rule.coverage:.0%} of held-out rows; {rule.error_rate:.1%} of those are wrong")
    return model


def predict(folder: str, texts: list[str]) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    import bayesian_transformer.hf  # noqa: F401  (registers the model with the Auto classes)

    model = AutoModelForSequenceClassification.from_pretrained(folder)
    out = model.predict(**AutoTokenizer.from_pretrained(folder)(texts, truncation=True))
    for row, text in enumerate(texts):
        probability, label = out["probs"][row].max(0)
        print(
            f"{'REVIEW' if out['needs_review'][row] else 'ok':6} "
            f"{model.config.id2label[label.item()]}  p={probability:.2f}  "
            f"unfamiliarity={out['unfamiliarity'][row]:.2f}  {text!r}"
        )


def read_rows(
    path: Path, text: str = "text", label: str = "label", encoding: str = "utf-8"
) -> Rows:
    """Two named columns of a table, as spreadsheets save it. Labels ignore case."""
    content = decode(path.read_bytes(), encoding)
    records, header = find_header(content, [text, label])
    columns = header.index(text.casefold()), header.index(label.casefold())
    rows = []
    try:
        for record in records:
            cells = [cell.strip() for cell in record] + [""] * (len(header) - len(record))
            if any(cells[len(header) :]):
                raise ValueError("it has more cells than the header; is a text missing its quotes?")
            if not any(cells) or [cell.casefold() for cell in cells] == header:
                continue
            if not all(cells[column] for column in columns):
                raise ValueError(f"its {text} or {label} is empty")
            name = unicodedata.normalize("NFKC", cells[columns[1]]).casefold()
            rows.append((cells[columns[0]], name))
    except (csv.Error, ValueError) as error:
        raise ValueError(f"line {records.line_num}: {error}") from error
    counts = collections.Counter(label for _, label in rows)
    if len(counts) < 2 or min(counts.values()) < FEWEST_OF_A_LABEL:
        raise ValueError(
            f"expected 2 or more labels with {FEWEST_OF_A_LABEL} rows each; the rarest are "
            f"{dict(counts.most_common()[-3:])}"
        )
    return rows


def decode(data: bytes, encoding: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not {encoding} text; pass --encoding, such as cp1252") from error


def find_header(content: str, wanted: list[str]) -> tuple[Any, list[str]]:
    """A reader at the first record, and the column names. Titles above the header are skipped."""
    csv.field_size_limit(2**31 - 1)
    lines = list(io.StringIO(content, newline=None))
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
            header = [cell.strip().casefold() for cell in next(csv.reader([line], **options))]
            if all(header.count(name.casefold()) == 1 for name in wanted):
                # Blank lines stand in for those read, to keep the line numbers.
                body = [""] * (number + 1) + lines[number + 1 :]
                return csv.reader(body, strict=True, **options), header
    raise ValueError(
        f"no header has each of the columns {wanted} once, and the file starts {content[:60]!r}; "
        "name them with --text-column and --label-column"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("csv", type=Path, help="labelled texts: a few thousand rows or more")
    add("texts", nargs="+", help="texts to classify")
    add("--save", required=True, help="a folder for the model")
    add("--text-column", default="text")
    add("--label-column", default="label")
    add("--encoding", default="utf-8")
    add("--tokenizer", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    add("--epochs", type=int, default=3)
    add("--max-error-rate", type=float, default=0.1, help="among the texts that are not flagged")
    args = parser.parse_args(argv)
    if args.epochs < 1 or not 0 < args.max_error_rate < 1:
        parser.error("--epochs must be at least 1, and --max-error-rate between 0 and 1")
    try:
        rows = read_rows(args.csv, args.text_column, args.label_column, args.encoding)
    except (OSError, LookupError, ValueError) as error:
        sys.exit(f"error: {args.csv}: {error}")

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer, model_max_length=MAX_TOKENS)
    if tokenizer.pad_token is None:  # As in GPT-2's. Padding is masked, so any token will do.
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    train(rows, tokenizer, args).save_pretrained(args.save)
    tokenizer.save_pretrained(args.save)
    predict(args.save, args.texts)


if __name__ == "__main__":
    main()
